#include "base/map.h"

#include <xxhash.h>

#define HASH_NONFATAL_OOM 1
#define HASH_FUNCTION(key, size, hash) ((hash) = (unsigned)XXH3_64bits(key, size))
#define uthash_malloc(size) mem_resize(NULL, size)
#define uthash_free(memory, size) mem_free(memory)
#include <uthash.h>

struct map_node {
    UT_hash_handle hh;
    const void *value;
    uint8_t key[];
};

static struct map_node *find(const struct map *table, const void *key, size_t key_size)
{
    struct map_node *node;
    HASH_FIND(hh, table->nodes, key, key_size, node);
    return node;
}

void *map_get(const struct map *table, const void *key, size_t key_size)
{
    struct map_node *node = find(table, key, key_size);
    return node ? (void *)node->value : NULL;
}

int map_put(struct map *table, const void *key, size_t key_size, const void *value)
{
    struct map_node *node = find(table, key, key_size);
    if (!node) {
        node = arena_alloc(&table->arena, 1, sizeof *node + key_size);
        if (!node)
            return CKPT_ENOMEM;
        memcpy(node->key, key, key_size);
        HASH_ADD_KEYPTR(hh, table->nodes, node->key, key_size, node);
        if (!node->hh.tbl)
            return CKPT_ENOMEM;
    }
    node->value = value;
    return CKPT_OK;
}

int map_mark(struct map *table, const void *key, size_t key_size)
{
    return map_put(table, key, key_size, "");
}

void map_free(struct map *table)
{
    HASH_CLEAR(hh, table->nodes);
    arena_free(&table->arena);
}
