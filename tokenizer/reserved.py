"""What every vocabulary sets aside, and how large it may be."""

from .errors import TokenizerError

MAX_VOCAB_SIZE = 2**20  # four times the largest in use

ROLES = {"bos": "<|bos|>", "eos": "<|endoftext|>", "pad": "<|pad|>", "unk": "<|unk|>"}
SPARES = tuple(f"<|spare_{number}|>" for number in range(4))
FIM_TOKENS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")  # as llama.cpp knows them
RESERVED = (*ROLES.values(), "<|im_start|>", "<|im_end|>", *SPARES)


def check_size(size: int) -> None:
    if size > MAX_VOCAB_SIZE:
        raise TokenizerError(
            f"a vocabulary of {size:,} is too large: vocab_size can be at most {MAX_VOCAB_SIZE:,}"
        )


def check_room(vocab_size: int, smallest: int) -> None:
    check_size(vocab_size)
    if vocab_size < smallest:
        raise TokenizerError(f"vocab_size must be at least {smallest} for this kind of tokenizer")
