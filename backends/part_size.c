#include "backends/part_size.h"

#include "base/memory.h"

uint64_t storage_upload_part_size(uint64_t object_size)
{
    return max_u64(16 * MIB, round_up(object_size / STORAGE_UPLOAD_MOST_PARTS + 1, MIB));
}
