// The inner loops: exact int32 products of codes with weights [n, depth], which are read as they are stored.
#pragma once
#include "dot.h"

// A task multiplies a panel of rows by this many columns at a time, then applies the epilogue to them.
#define COLUMNS 96

// The accumulators of a tile, and its operands, must fit the vector registers.
#if LANES == 16 || defined(__ARM_FEATURE_DOTPROD)
#define PANEL_VECTORS 4
#define TILE_ROWS 4
#else
#define PANEL_VECTORS 2
#define TILE_ROWS 2
#endif
#define TILE_COLUMNS 6
#define PANEL (PANEL_VECTORS * LANES)

// Up to this many rows, a vector holds a stretch of one row. Beyond it, a vector holds four codes each of LANES rows.
// A panel's corrections cost more where a dot SATURATES, so it takes more rows to pay for them.
#define FEW_ROWS (SATURATES ? 15 : LANES / 2)

// Memory delivers one sequential stream fastest, so the weights are prefetched in order, this many bytes ahead.
#define AHEAD 4096
// On AMD's CPUs, which alone have SSE4a, they can also be kept out of the larger caches, where they would push out the
// interpreter. Intel's would then fetch them more slowly.
#ifdef __SSE4A__
#define STREAMED 0
#else
#define STREAMED 3
#endif

// Few rows, whose time goes to reading the weights. A tile has four columns, and takes them `together` at a time.
// `x` is [rows, stride], padded with zeros. `acc` is [rows, COLUMNS], and lacks the correction for BIAS.
INLINE void stream_tile(int rows, int symmetric, int32_t *acc, const int8_t *x, int64_t stride, const int8_t *weight,
                        int64_t depth, int64_t columns) {
  const int together = rows <= 2 ? 1 : 4;
  const int8_t *next = weight + AHEAD + (together > 1) * together * depth;
  vi sums[TILE_ROWS][4] = {0};
#define STEP(count)                                                                            \
  UNROLL for (int j = first; j < first + together; j++) {                                      \
    const vi codes = load_bytes(weight + MIN(j, columns - 1) * depth + k, count);              \
    __builtin_prefetch(next, 0, STREAMED);                                                     \
    next += count;                                                                             \
    UNROLL for (int i = 0; i < rows; i++)                                                      \
      sums[i][j] = exact_dot(sums[i][j], codes, *(const vi *)(x + i * stride + k), symmetric); \
  }
  UNROLL for (int first = 0; first < 4; first += together) {
    int64_t k = 0;
    for (; k + BYTES <= depth; k += BYTES) STEP(BYTES);
    if (k < depth) STEP(depth - k);
  }
#undef STEP
  UNROLL for (int i = 0; i < rows; i++) {
    const vi even = ADD_ZIPPED(sums[i][0], sums[i][2]), odd = ADD_ZIPPED(sums[i][1], sums[i][3]);
    vi four = ADD_ZIPPED(even, odd);
    FOLD(four, 4, ADD);
    memcpy(acc + i * COLUMNS, &four, 4 * sizeof(int32_t));
  }
}

INLINE void stream_columns(int symmetric, int32_t *acc, const int8_t *x, int64_t rows, const int8_t *weight,
                           int64_t depth, int64_t columns) {
  const int64_t stride = ROUND_UP(depth, BYTES);
  for (int64_t j = 0; j < columns; j += 4)
    for (int64_t i = 0; i < rows; i += TILE_ROWS) {
      UNROLL for (int count = 1; count <= TILE_ROWS; count++)
        if (count == MIN(rows - i, TILE_ROWS))
          stream_tile(count, symmetric, acc + i * COLUMNS + j, x + i * stride, stride, weight + j * depth, depth,
                      columns - j);
    }
}

// `symmetric` promises that the input has no -128.
static __attribute__((noinline)) void multiply_few(int32_t *acc, const int8_t *x, int64_t rows, const int8_t *weight,
                                                   int64_t depth, int64_t columns, int symmetric) {
  if (SATURATES && symmetric)
    stream_columns(1, acc, x, rows, weight, depth, columns);
  else
    stream_columns(0, acc, x, rows, weight, depth, columns);
}

// Many rows. Four codes of a weight row are broadcast to all lanes, so the weights need no packed copy: only the input
// is packed. It takes four codes from every `step`, so `panel` is [depth / step, vectors], with FLIP in it.
// `acc` is [COLUMNS, PANEL], and lacks both of the corrections in corrections.h.
INLINE void panel_tile(int vectors, int width, int32_t *acc, const vi *panel, const int8_t *weight, int64_t depth,
                       int64_t step, int64_t columns) {
  vi sums[2 * TILE_COLUMNS][PANEL_VECTORS] = {0};
  const int8_t *w[2 * TILE_COLUMNS], *next = weight + width * depth;
  UNROLL for (int j = 0; j < width; j++)
    w[j] = weight + MIN(j, columns - 1) * depth;
  for (int64_t k = 0; k < depth; k += step, panel += vectors, next += step * width) {
    __builtin_prefetch(next, 0, 2);
    UNROLL for (int j = 0; j < width; j++) {
      const vi four = splat_int(load_quad(w[j] + k));
      UNROLL for (int i = 0; i < vectors; i++)
        sums[j][i] = dot(sums[j][i], panel[i], four);
    }
  }
  UNROLL for (int j = 0; j < width; j++) UNROLL
    for (int i = 0; i < vectors; i++) *(vi *)(acc + j * PANEL + i * LANES) = sums[j][i];
}

static __attribute__((noinline)) void multiply_panel(int32_t *acc, const vi *panel, int64_t rows, const int8_t *weight,
                                                     int64_t depth, int64_t step, int64_t columns) {
  UNROLL for (int vectors = 1; vectors <= PANEL_VECTORS; vectors++) {
    const int width = vectors == 1 ? 8 : TILE_COLUMNS;  // with fewer accumulators, each dot would wait for the last
    if (vectors == CDIV(rows, LANES))
      for (int64_t j = 0; j < columns; j += width)
        panel_tile(vectors, width, acc + j * PANEL, panel, weight + j * depth, depth, step, columns - j);
  }
}
