/* The format of quantised tensors. Each row is cut into blocks of BLOCK_LENGTH elements, and its last one is
 * padded with zeros. A block has a **code** for each element, and then a little-endian bfloat16 scale. An
 * element is the scale times the **level** of its code, a product that float32 holds exactly.
 *
 * An 8-bit code is a signed byte, and is its own level. Byte i of a 4-bit block has the code of element i in
 * its low half, and that of element i + 16 in its high half. Files hold blocks, so none of this may change.
 */
#ifndef MOTH_QUANTIZED_FORMAT_H
#define MOTH_QUANTIZED_FORMAT_H

enum { BLOCK_LENGTH = 32, SCALE_BYTES = 2 };

/* The levels of the 4-bit codes. They lie closer together near zero, as weights do: Lloyd's algorithm found
 * them, on blocks drawn from a Student's t distribution with 12 degrees of freedom. */
#define FOUR_BIT_LEVELS -127, -104, -77, -57, -42, -30, -19, -9, 0, 9, 19, 30, 41, 55, 73, 99

static inline int quantized_block_bytes(int bits) {
    return BLOCK_LENGTH * bits / 8 + SCALE_BYTES;
}

#endif
