/* What reading and writing a graph file share. docs/files.md describes the format. */
#ifndef MOTH_GRAPH_FORMAT_H
#define MOTH_GRAPH_FORMAT_H

#include "graph.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "a graph file is little-endian, and its numbers are copied as they are"
#endif

#define GRAPH_MAGIC "MOTHGRPH"
enum { GRAPH_VERSION = 3 };

typedef struct graph_header {
    char magic[8];
    uint32_t version;
    uint32_t description_bytes;
} graph_header;

enum { MAX_DESCRIPTION_BYTES = 1 << 28 };

/* The byte before the type of an input or an output. */
typedef enum type_tag { NO_TENSOR, DESCRIBED_TENSOR, NO_DESCRIPTION } type_tag;

/* The byte before each operand. */
typedef enum operand_tag {
    OPERAND_NONE,
    OPERAND_VALUE,
    OPERAND_VALUES,
    OPERAND_BOOL,
    OPERAND_INT,
    OPERAND_FLOAT,
    OPERAND_STRING,
    OPERAND_DTYPE,
    OPERAND_DEVICE,
    OPERAND_INTS,
    OPERAND_FLOATS,
    OPERAND_INT64
} operand_tag;

/* The CRC-32 of zlib and PNG. */
typedef struct crc_table {
    uint32_t of[8][256];
} crc_table;

void crc_start(crc_table *table);
uint32_t crc_of(const crc_table *table, const void *bytes, int64_t count);

/* A tensor of any dtype over a buffer of bytes. `where` is in elements, but for its offset. */
moth_status buffer_view(moth_context *context, const moth_tensor *buffer, moth_dtype dtype,
                        const layout *where, moth_tensor **view);

/* Calls copy_. */
moth_status copy_elements(moth_context *context, moth_tensor *target, moth_tensor *source);

#endif
