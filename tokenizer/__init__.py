"""Text to ids and back: several kinds of tokenizer behind one interface."""

from .accelerated import Accelerated
from .base import Tokenizer
from .bpe import BPETokenizer
from .char import CharTokenizer
from .chat.conversation import Chat, Messages, set_chat_template
from .errors import TokenizerError
from .hugging_face import HuggingFaceTokenizer
from .kinds import TRAINABLE, load, train, train_like
from .postprocessor import Postprocessor
from .reserved import MAX_VOCAB_SIZE
from .sentence_piece import SentencePieceTokenizer
from .stream import StreamDecoder
from .word import WordTokenizer

__all__ = [
    "MAX_VOCAB_SIZE",
    "TRAINABLE",
    "Accelerated",
    "BPETokenizer",
    "CharTokenizer",
    "Chat",
    "HuggingFaceTokenizer",
    "Messages",
    "Postprocessor",
    "SentencePieceTokenizer",
    "StreamDecoder",
    "Tokenizer",
    "TokenizerError",
    "WordTokenizer",
    "load",
    "set_chat_template",
    "train",
    "train_like",
]
