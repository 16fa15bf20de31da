"""SentencePiece, unigram or BPE: trained here to be lossless, or somebody's `.model` file."""

import base64
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Self

from .base import Tokenizer, reserved_by, well_formed
from .errors import TokenizerError
from .reserved import ROLES, check_room

_SPACE_MARK = "\u2581"  # how SentencePiece writes a space
_MAX_SENTENCE = 4096  # characters; its trainers slow down sharply on longer ones
_ALPHABET_SHARE = 0.8  # of the free ids, when there are too many characters; the rest join them


def _sentences(texts: Iterable[str]) -> Iterator[str]:
    """Lines: the line break is a token of its own, and no piece may reach across one."""
    for text in map(well_formed, texts):
        for line in text.split("\n"):
            for start in range(0, len(line), _MAX_SENTENCE):
                yield line[start : start + _MAX_SENTENCE]


def _within_alphabet(sentences: list[str], room: int) -> list[str]:
    """The sentences cut at their rarest characters, if not all of those have room for an id.

    SentencePiece insists on an id for nearly every character that it sees. The others are spelled
    in bytes.
    """
    text = "".join(sentences)
    if len({" ", *text}) <= room:
        return sentences
    commonest = Counter(text).most_common(int(room * _ALPHABET_SHARE))
    alphabet = " " + "".join(character for character, _ in commonest)
    stretch = re.compile(f"[{re.escape(alphabet)}]+")
    return [found for sentence in sentences for found in stretch.findall(sentence)]


class SentencePieceTokenizer(Tokenizer):
    kind = "unigram"
    stored = ("model", "lossless")

    def __init__(self, model: bytes, roles: dict[str, str] | None = None) -> None:
        """Without `roles` the model is a stranger's: it keeps its own, and gains a PAD."""
        self.model = base64.b64encode(model).decode()
        self.lossless = roles is not None
        self._open()
        processor = self._processor
        is_bpe = self._proto().trainer_spec.model_type == 2
        self.kind = "sp-bpe" if is_bpe else "unigram"
        tokens = processor.id_to_piece(list(range(processor.get_piece_size())))
        special = [
            token
            for index, token in enumerate(tokens)
            if processor.is_control(index) or processor.is_unknown(index)
        ]
        if roles is None:
            own = {role: getattr(processor, f"{role}_id")() for role in ROLES}
            roles = {role: tokens[index] for role, index in own.items() if index >= 0}
        super().__init__(tokens, special, {"eos": ROLES["eos"]} | roles)
        self.add_special(**{role: ROLES[role] for role in ("eos", "pad") if role not in roles})

    @classmethod
    def train(
        cls, texts: Iterable[str], vocab_size: int, like: Self | None = None, kind: str = "unigram"
    ) -> Self:
        import sentencepiece

        special, roles = reserved_by(like), like.roles if like else ROLES
        fixed = 256 + len(special) + 1  # with the bytes and the line break
        check_room(vocab_size, fixed + 1)
        sentences = list(_sentences(texts))
        if not any(sentences):
            raise TokenizerError("SentencePiece cannot train: the text is empty")
        sentences = _within_alphabet(sentences, vocab_size - fixed)
        if not any(" " in sentence for sentence in sentences):
            sentences.append(" ")  # see required_chars
        model = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(sentences),
                model_writer=model,
                model_type="bpe" if (like.kind if like else kind) == "sp-bpe" else "unigram",
                vocab_size=vocab_size,
                hard_vocab_limit=False,  # a small corpus gives fewer tokens, not an error
                unk_id=special.index(roles["unk"]),
                unk_piece=roles["unk"],
                bos_id=-1,
                eos_id=-1,
                control_symbols=[token for token in special if token != roles["unk"]],
                # Together, these give any text back exactly.
                byte_fallback=True,
                required_chars=_SPACE_MARK,  # in bytes, a space would come back as the mark
                normalization_rule_name="identity",
                remove_extra_whitespaces=False,
                add_dummy_prefix=False,
                allow_whitespace_only_pieces=True,
                user_defined_symbols=["\n"],
                max_sentence_length=4 * _MAX_SENTENCE,
                shrinking_factor=0.5,  # 1.6 times as fast as its default, for 0.3% more tokens
                num_threads=8,  # fixed, since the result depends on it
                minloglevel=2,
            )
        except RuntimeError as error:
            # What follows its first sentence is advice about flags of its own.
            reason = str(error).rpartition("] ")[2].partition(". ")[0] or "the text is empty"
            raise TokenizerError(
                f"SentencePiece cannot train vocab_size={vocab_size}: {reason}"
            ) from None
        return cls(model.getvalue(), roles)

    def _open(self) -> None:
        import sentencepiece

        self._processor = sentencepiece.SentencePieceProcessor(
            model_proto=base64.b64decode(self.model)
        )

    def _rebuild(self) -> None:
        super()._rebuild()
        self._open()

    def _encode(self, text: str) -> list[int]:
        if not self.lossless or _SPACE_MARK not in text:
            return self._processor.encode(text)
        # A literal mark would come back as a space, so it is spelled in bytes.
        mark = [self.ids[f"<0x{byte:02X}>"] for byte in _SPACE_MARK.encode()]
        parts = [self._processor.encode(part) for part in text.split(_SPACE_MARK)]
        return [index for part in parts for index in mark + part][len(mark) :]

    def _decode(self, ids: list[int]) -> str:
        return self._decode_runs(ids, self._processor.decode)

    def _proto(self) -> Any:
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

        return ModelProto.FromString(base64.b64decode(self.model))

    def _put(self, index: int, token: str, special: bool) -> None:
        token, proto = token if special else token.replace(" ", _SPACE_MARK), self._proto()
        if not special and token in self.ids:
            return
        piece = proto.pieces.add() if index == len(self) else proto.pieces[index]
        piece.piece, piece.type = token, piece.CONTROL if special else piece.USER_DEFINED
        self.model = base64.b64encode(proto.SerializeToString()).decode()
        super()._put(index, token, special)

    def _droppable(self) -> list[int]:
        # Pieces are listed from the likeliest, or the first merged, to the last.
        return [
            index
            for index in super()._droppable()
            if len(self.tokens[index]) > 1 and not self._processor.is_byte(index)
        ]

    def _keep(self, ids: list[int]) -> None:
        proto = self._proto()
        for index in sorted(set(range(len(self))) - set(ids), reverse=True):
            del proto.pieces[index]
        self.model = base64.b64encode(proto.SerializeToString()).decode()
        super()._keep(ids)
