// Find a block of a product's rows, and copy their codes into the layout that the tiles read.
//
// This is all that tells the products apart. A matmul's rows follow each other, an expert's are those routed to it, and
// a convolution's are windows, which exist only here, a block at a time.
#pragma once
#include "jobs.h"
#include "tiles.h"

#define MOST_ROWS 256

// Rows that go through the same matrix.
typedef struct {
  int64_t item, first, count;
} Block;

typedef struct {
  const Block *block;  // the one that the rest describes
  int64_t is_few, is_symmetric;
  int64_t source[MOST_ROWS];  // the row of `codes`; for a window, the first row of its image
  int64_t out[MOST_ROWS];     // the index of the row's first output
  int32_t top[MOST_ROWS], left[MOST_ROWS];
  // These may be read a vector at a time from any row.
  float scale[MOST_ROWS + LANES];
  int32_t zero_point[MOST_ROWS + LANES], sum[MOST_ROWS + LANES];
  ALIGNED int8_t codes[];
} Rows;

INLINE int64_t taps_of(const Layer *layer) { return layer->images ? layer->kernel_height * layer->kernel_width : 1; }

INLINE int64_t column_stride(const Layer *layer) {
  return layer->out_channels_first ? layer->out_height * layer->out_width : 1;
}

INLINE int are_few(const Layer *layer, int64_t rows) { return rows <= FEW_ROWS && column_stride(layer) == 1; }

// An image's stem has so few channels that only the first four codes of each tap count. The rest meet zero weights.
INLINE int64_t quad_stride(const Layer *layer) { return layer->images && layer->k <= 4 ? layer->width : 4; }

// `slots` lists the slots by their expert.
static void locate_rows(const Layer *layer, const int64_t *slots, const Block *block, Rows *rows) {
  const int64_t n = layer->n, groups = layer->items, across = MAX(layer->out_width, 1),
                area = MAX(layer->out_height, 1) * across;
  int64_t image = block->first / area, y = block->first % area / across, x = block->first % across;
  for (int64_t i = 0; i < block->count; i++) {
    const int64_t row = slots ? slots[block->first + i] : block->first + i;
    int64_t scale = rows->source[i] = slots ? row / (layer->slots / layer->rows) : row;
    rows->out[i] = row * n;
    if (layer->images) {
      const int64_t plane = image * groups + block->item;
      rows->source[i] = plane * layer->in_height * layer->in_width;
      rows->top[i] = y * layer->stride_height - layer->pad_top;
      rows->left[i] = x * layer->stride_width - layer->pad_left;
      rows->out[i] = layer->out_channels_first ? plane * n * area + y * across + x : (row * groups + block->item) * n;
      scale = taps_of(layer) > 1 ? plane : rows->source[i] + rows->top[i] * layer->in_width + rows->left[i];
      if (++x == across) x = 0, y++;
      if (y == layer->out_height) y = 0, image++;
    }
    rows->scale[i] = layer->x_scales ? layer->x_scales[scale] : layer->x_scale;
    rows->zero_point[i] = layer->x_zero_points ? layer->x_zero_points[scale] : layer->x_zero_point;
    rows->sum[i] = 0;
  }
  for (int64_t i = block->count; i < block->count + LANES; i++) rows->scale[i] = rows->zero_point[i] = rows->sum[i] = 0;
}

// The codes of row i under one tap of the window. Outside the image they are `padding`.
INLINE const int8_t *tap_codes(const Layer *layer, const Rows *rows, int64_t i, int64_t down, int64_t right,
                               const int8_t *padding) {
  if (!layer->images) return layer->codes + rows->source[i] * layer->width;
  const uint64_t y = rows->top[i] + down, x = rows->left[i] + right;
  if (y >= (uint64_t)layer->in_height || x >= (uint64_t)layer->in_width) return padding;
  return layer->codes + (rows->source[i] + y * layer->in_width + x) * layer->width;
}

static void pack_rows(const Layer *job, const int8_t *padding, Rows *rows) {
  const Layer copy = *job, *layer = &copy;  // so that the compiler knows that no store changes it
  const int64_t count = rows->block->count, width = layer->width, taps = taps_of(layer), depth = taps * width;
  const int64_t stride = ROUND_UP(depth, BYTES), across = MAX(layer->kernel_width, 1), is_few = rows->is_few;
  for (int64_t first = 0; first < count; first += LANES) {
    const int64_t in_panel = first % PANEL, vectors = MIN(CDIV(count - (first - in_panel), LANES), PANEL_VECTORS);
    vi *panel = (vi *)(rows->codes + (first - in_panel) * depth) + in_panel / LANES;
    for (int64_t tap = 0, row = 0, column = 0; tap < taps; tap++) {
      const int64_t down = row * layer->dilation_height, right = column * layer->dilation_width;
      if (++column == across) column = 0, row++;
      const int8_t *from[LANES];
      for (int i = 0; i < LANES; i++) from[i] = tap_codes(layer, rows, MIN(first + i, count - 1), down, right, padding);
      for (int i = 0; layer->weight_zero_point && i < MIN(LANES, count - first); i++)
        rows->sum[first + i] += sum_codes(from[i], width) - rows->zero_point[first + i] * width;
      if (is_few) {
        for (int i = 0; i < MIN(count - first, LANES); i++)
          memcpy(rows->codes + (first + i) * stride + tap * width, from[i], width);
      } else if (quad_stride(layer) > 4) {
#define QUAD(s, i) load_quad(from[i])
        panel[tap * vectors] = (vi){EACH_LANE(QUAD, 0)} ^ FLIP;
#undef QUAD
      } else {
        for (int64_t k = 0; k < width; k += BYTES) {
          vi square[LANES];
          UNROLL for (int i = 0; i < LANES; i++)
            square[i] = load_bytes(from[i] + k, width - k);
          transpose(square);
          UNROLL for (int i = 0; i < LANES; i++)
            if (k + 4 * i < width) panel[((tap * width + k) / 4 + i) * vectors] = square[i] ^ FLIP;
        }
      }
    }
  }
  vi lowest = {0};
  for (int64_t i = 0; rows->is_few && i < count; i++) {
    memset(rows->codes + i * stride + depth, 0, stride - depth);
    for (int64_t k = 0; SATURATES && k < stride; k += BYTES)
      lowest |= (vi)(*(vbytes *)(rows->codes + i * stride + k) == -128);
  }
  rows->is_symmetric = !max_lane((lowest != 0) & 1);
}
