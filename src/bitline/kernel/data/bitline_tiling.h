/* What a tiling library for Bitline implements. It is C99 and C++, and links to nothing. */
#ifndef BITLINE_TILING_H
#define BITLINE_TILING_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define BITLINE_MAX_TILING_BYTES 2048

typedef struct {
    const char *name;
    const char *dtype;    /* such as "float16" */
    const char *format;   /* such as "ND" */
    int64_t position;     /* in the operator file; the tensors of a list share one */
    int64_t rank;
    const int64_t *shape;
    int64_t size;         /* its elements */
    int64_t item_bytes;
    double value;         /* of a scalar */
} BitlineTensor;

typedef struct {
    const char *name;
    const char *text;     /* a string's value, and any other as JSON */
    int64_t count;        /* of numbers: 1 for a number or a bool, or a list's length */
    const int64_t *ints;
    const double *floats;
} BitlineAttr;

typedef struct {
    const char *op_type;
    int64_t input_count;  /* those that the file ignores are left out */
    const BitlineTensor *inputs;
    int64_t output_count;
    const BitlineTensor *outputs;
    int64_t attr_count;
    const BitlineAttr *attrs;
    int64_t cores;
    int64_t global_bytes;
    int64_t shared_bytes;   /* of one core */
    int64_t register_bytes; /* likewise */
    int64_t vector_lanes;
    int64_t matrix_rows;
    int64_t matrix_cols;
    double global_bytes_per_cycle;
} BitlineContext;

/* It starts as zeros. */
typedef struct {
    int64_t block_dim;    /* the cores that run the kernel */
    uint64_t tiling_key;  /* any number, by which the kernel may choose among its variants */
    int64_t workspace;    /* the bytes that the kernel allocates in global */
    char error[256];      /* why the function returns something other than 0 */
    const char *fields;   /* BITLINE_SET_TILING sets these three */
    int64_t data_bytes;
    unsigned char data[BITLINE_MAX_TILING_BYTES];
} BitlineTiling;

/* The library's one entry point. It returns 0 if it has filled `tiling`. */
#ifdef __cplusplus
extern "C"
#endif
__attribute__((visibility("default")))
int bitline_tiling(const BitlineContext *context, BitlineTiling *tiling);

#define BITLINE_TEXT(...) #__VA_ARGS__

/* Declares a struct and keeps its text, from which Bitline learns the names and the layout:
   BITLINE_TILING_STRUCT(AddTiling, uint32_t totalLength; uint32_t tileNum;) */
#define BITLINE_TILING_STRUCT(Type, ...) \
    typedef struct { __VA_ARGS__ } Type; \
    static const char Type##_fields[] = BITLINE_TEXT(__VA_ARGS__);

/* Hands over `value`, a variable of that type. */
#define BITLINE_SET_TILING(tiling, Type, value) \
    bitline_set_tiling(tiling, Type##_fields, &(value), sizeof(Type))

static inline void bitline_set_tiling(
    BitlineTiling *tiling, const char *fields, const void *data, size_t size) {
    tiling->fields = fields;
    tiling->data_bytes = (int64_t)size;
    if (size <= BITLINE_MAX_TILING_BYTES) memcpy(tiling->data, data, size);
}

/* NULL if the operator has no attribute of that name. */
static inline const BitlineAttr *bitline_attr(const BitlineContext *context, const char *name) {
    for (int64_t i = 0; i < context->attr_count; i++)
        if (strcmp(context->attrs[i].name, name) == 0) return &context->attrs[i];
    return NULL;
}

/* For `return bitline_refuse(tiling, "why");` */
static inline int bitline_refuse(BitlineTiling *tiling, const char *why) {
    snprintf(tiling->error, sizeof tiling->error, "%s", why);
    return 1;
}

#endif
