"""How byte-level BPE spells bytes: the visible Latin-1 ones as they are, the rest from U+0100."""

_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(256)) - set(_VISIBLE))

CHAR_OF_BYTE = {byte: chr(byte) for byte in _VISIBLE} | {
    byte: chr(0x100 + rank) for rank, byte in enumerate(_HIDDEN)
}
BYTE_OF_CHAR = {char: byte for byte, char in CHAR_OF_BYTE.items()}
