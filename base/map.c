/* Open addressing with linear probing, in a table that is at most half full. */
#include "base/map.h"

#include <string.h>
#include <xxhash.h>

enum {
    FIRST_CAPACITY = 16
};

struct map_node {
    uint64_t hash;
    const void *value;
    size_t key_size;
    uint8_t key[];
};

/* The slot that holds the key, or else the empty one where it belongs. */
static struct map_node **find(const struct map *table, uint64_t hash, const void *key,
                              size_t key_size)
{
    for (size_t i = hash;; i++) {
        struct map_node **slot = &table->nodes[i & (table->capacity - 1)], *node = *slot;
        if (!node || (node->hash == hash && node->key_size == key_size &&
                      memcmp(node->key, key, key_size) == 0))
            return slot;
    }
}

static struct map_node *node_of(const struct map *table, uint64_t hash, const void *key,
                                size_t key_size)
{
    return table->nodes ? *find(table, hash, key, key_size) : NULL;
}

static int grow(struct map *table)
{
    struct map larger = {.capacity = table->nodes ? 2 * table->capacity : FIRST_CAPACITY};
    larger.nodes = mem_alloc(larger.capacity, sizeof(struct map_node *));
    if (!larger.nodes)
        return CKPT_ENOMEM;
    for (size_t i = 0; table->nodes && i < table->capacity; i++) {
        struct map_node *node = table->nodes[i];
        if (node)
            *find(&larger, node->hash, node->key, node->key_size) = node;
    }
    mem_free(table->nodes);
    table->nodes = larger.nodes;
    table->capacity = larger.capacity;
    return CKPT_OK;
}

void *map_get(const struct map *table, const void *key, size_t key_size)
{
    struct map_node *node = node_of(table, XXH3_64bits(key, key_size), key, key_size);
    return node ? (void *)node->value : NULL;
}

int map_put(struct map *table, const void *key, size_t key_size, const void *value)
{
    uint64_t hash = XXH3_64bits(key, key_size);
    struct map_node *node = node_of(table, hash, key, key_size);
    if (!node) {
        node = arena_alloc(&table->arena, 1, sizeof *node + key_size);
        if (!node)
            return CKPT_ENOMEM;
        if (!table->nodes || table->count == table->capacity / 2)
            TRY(grow(table));
        node->hash = hash;
        node->key_size = key_size;
        memcpy(node->key, key, key_size);
        *find(table, hash, key, key_size) = node;
        table->count++;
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
    mem_free(table->nodes);
    arena_free(&table->arena);
    *table = (struct map){0};
}
