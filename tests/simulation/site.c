#include "tests/simulation/site.h"

#include <stdio.h>
#include <string.h>

static VEC(struct file *) sites[SITES]; /* by key */

static size_t first_from(enum site where, const char *key)
{
    size_t low = 0, high = sites[where].count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (strcmp(sites[where].items[middle]->key.text, key) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static struct file *file_at(enum site where, size_t index)
{
    return index < sites[where].count ? sites[where].items[index] : NULL;
}

struct file *site_find(enum site where, const char *key)
{
    struct file *file = file_at(where, first_from(where, key));
    return file && strcmp(file->key.text, key) == 0 ? file : NULL;
}

struct file *site_after(enum site where, const char *key)
{
    return file_at(where, first_from(where, key) + (site_find(where, key) != NULL));
}

struct file *site_any(enum site where, const char *text)
{
    struct file *chosen = NULL;
    uint64_t seen = 0;
    VEC_EACH (file, &sites[where])
        if (strstr((*file)->key.text, text) && one_in(++seen))
            chosen = *file;
    return chosen;
}

struct file *site_put(enum site where, const char *key, struct buffer *bytes,
                      const struct process *writer)
{
    struct file *file = mem_alloc(1, sizeof *file);
    require(file && VEC_RESERVE(&sites[where], 1) == CKPT_OK, "out of memory");
    *file = (struct file){.bytes = *bytes, .writer = writer, .put_at = world_now()};
    *bytes = (struct buffer){0};
    snprintf(file->key.text, sizeof file->key.text, "%s", key);
    site_drop(where, key);
    size_t at = first_from(where, file->key.text);
    struct file **slot = sites[where].items + at;
    memmove(slot + 1, slot, (sites[where].count++ - at) * sizeof(struct file *));
    return *slot = file;
}

void site_drop(enum site where, const char *key)
{
    if (!site_find(where, key))
        return;
    size_t at = first_from(where, key);
    struct file **slot = sites[where].items + at;
    buffer_free(&(*slot)->bytes);
    mem_free(*slot);
    memmove(slot, slot + 1, (--sites[where].count - at) * sizeof(struct file *));
}

void site_clear(enum site where)
{
    while (sites[where].count > 0)
        site_drop(where, file_at(where, sites[where].count - 1)->key.text);
    VEC_FREE(&sites[where]);
}
