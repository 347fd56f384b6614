// Tell quickly that nothing about a model has changed. It is called with Python's lock held, and reads no private data.
#pragma once
#include <string.h>

#include "jobs.h"

// As DLPack defines it.
typedef struct {
  void *data;
  int32_t device_type, device_id, dimensions, dtype;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} DLTensor;

static uint64_t mixed(uint64_t digest, uint64_t word) {
  digest = (digest ^ word) * 0x9e3779b97f4a7c15;
  return digest ^ digest >> 29;
}

// Of the entries of the dicts, and of the places and shapes of the tensors. It is 0 if anything has changed.
uint64_t digest_of(const Watch *job) {
  int (*next_entry)(void *, intptr_t *, void **, void **) = job->next_entry;
  int (*describe)(void *, DLTensor *) = job->describe;
  uint64_t digest = 1;
  for (int64_t i = 0; i < job->dict_count; i++, digest++) {
    if (i + 8 < job->dict_count) __builtin_prefetch((void *)job->dicts[i + 8]);
    void *key, *value;
    for (intptr_t at = 0; next_entry((void *)job->dicts[i], &at, &key, &value);)
      digest = mixed(digest, (uintptr_t)key * 0x100000001b3 + (uintptr_t)value);
  }
  for (int64_t i = 0; i < job->tensor_count; i++) {
    if (i + 8 < job->tensor_count) __builtin_prefetch((void *)job->tensors[i + 8]);
    DLTensor tensor;
    if (describe((void *)job->tensors[i], &tensor)) return ((void (*)(void))job->clear_error)(), 0;
    digest = mixed(mixed(digest, (uintptr_t)tensor.data + tensor.byte_offset), (uint32_t)tensor.dtype);
    for (int j = 0; j < tensor.dimensions; j++) digest = mixed(mixed(digest, tensor.shape[j]), tensor.strides[j]);
  }
  if (job->digest && job->digest != (int64_t)digest) return 0;  // the regions may be gone
  const char *copy = job->copies;
  for (const int64_t *region = job->regions; region < job->regions + 2 * job->region_count;
       copy += region[1], region += 2)
    if (memcmp((void *)region[0], copy, region[1])) return 0;
  return digest;
}
