/* Short ways to put, read and list objects, for the tests of backends. */
#include "tests/backends/objects.h"

#include "base/text.h"

#include <stdlib.h>

struct storage *objects_open(const char *address)
{
    struct storage *storage = NULL;
    expect_ok(storage_open(&storage, address, 60000));
    return storage;
}

const char *objects_on_other_client(const char *address)
{
    const char *first = getenv("TMPDIR"), *second = getenv("CHUNKPOINT_TEST_SECOND_MOUNT");
    if (!first || !second || !text_starts_with(address, first))
        return address;
    return scratch_format("%s%s", second, address + strlen(first));
}

int objects_put(struct storage *storage, const char *key, const char *text, unsigned flags)
{
    return storage_put(storage, key, &(ckpt_bytes){text, strlen(text)}, 1, flags, NULL);
}

int objects_remove(struct storage *storage, const char *key)
{
    return storage_remove(storage, &key, 1, NULL);
}

void objects_make(struct storage *storage, const char *const *keys)
{
    for (; *keys; keys++)
        expect_ok(objects_put(storage, *keys, *keys, 0));
}

static const char *keep(struct buffer *text)
{
    const char *kept = scratch_format("%s", buffer_text(text));
    buffer_free(text);
    return kept;
}

const char *objects_text(struct storage *storage, const char *key)
{
    struct buffer text = {0};
    expect_ok(storage_get_all(storage, key, 0, MIB, &text, NULL));
    return keep(&text);
}

static int join(void *arg, const char *key, uint64_t size)
{
    (void)size;
    struct buffer *keys = arg;
    buffer_printf(keys, "%s%s", keys->size ? "|" : "", key);
    return buffer_status(keys);
}

const char *objects_keys(struct storage *storage, const char *prefix, const char *after)
{
    struct buffer keys = {0};
    expect_ok(storage_list(storage, prefix, after, join, &keys, NULL));
    return keep(&keys);
}

struct pages objects_noise(size_t size)
{
    struct pages block = {0};
    expect_ok(pages_reserve(&block, size));
    uint64_t state = size;
    for (size_t i = 0; i < size; i++) {
        state = state * 6364136223846793005ULL + 1;
        block.data[i] = (uint8_t)(state >> 56);
    }
    return block;
}
