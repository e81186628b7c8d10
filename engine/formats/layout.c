/* Encoding and decoding the layout blob. */
#include "engine/formats/layout.h"

#include <string.h>

enum {
    LAYOUT_VERSION = 1
};

const char *weight_set_path(const struct weight_set *set)
{
    return *set->index_path ? set->index_path : set->shards[0].path;
}

static void put_bytes(struct buffer *out, const char *bytes, size_t size)
{
    buffer_put_varint(out, size);
    buffer_put(out, bytes, size);
}

static void put_paths(struct buffer *out, const struct path_list *paths)
{
    buffer_put_varint(out, paths->count);
    VEC_EACH (path, paths)
        buffer_put_text(out, *path);
}

static void put_set(struct buffer *out, const struct weight_set *set)
{
    buffer_put_text(out, set->prefix);
    buffer_put_text(out, set->index_path);
    put_bytes(out, set->index, set->index_size);
    buffer_put_varint(out, set->shard_count);
    for (size_t i = 0; i < set->shard_count; i++) {
        buffer_put_text(out, set->shards[i].path);
        put_bytes(out, set->shards[i].json, set->shards[i].json_size);
    }
}

int layout_encode(struct buffer *out, const struct layout *from)
{
    buffer_put_varint(out, LAYOUT_VERSION);
    buffer_put_varint(out, from->lone_file);
    put_paths(out, &from->executables);
    put_paths(out, &from->empty_folders);
    buffer_put_varint(out, from->sets.count);
    VEC_EACH (set, &from->sets)
        put_set(out, set);
    if (out->size > LAYOUT_MAX_BYTES)
        return fail(CKPT_ELIMIT, "its headers, indexes and paths are past the limit of 128 MB");
    return buffer_status(out);
}

static const char *get_bytes(struct cursor *in, size_t *size)
{
    *size = cursor_varint(in, in->left);
    return (const char *)cursor_skip(in, *size);
}

static int get_paths(struct path_list *paths, struct cursor *in, struct arena *arena)
{
    for (size_t left = cursor_varint(in, CKPT_MAX_ENTRIES); left > 0 && !in->status; left--)
        TRY(VEC_PUSH(paths, cursor_text(in, arena)));
    return CKPT_OK;
}

static void get_set(struct weight_set *set, struct cursor *in, struct arena *arena)
{
    set->prefix = cursor_text(in, arena);
    set->index_path = cursor_text(in, arena);
    set->index = get_bytes(in, &set->index_size);
    set->shards = cursor_array(in, &set->shard_count, 4, arena, sizeof *set->shards);
    cursor_require(in, set->shard_count == 1 || (set->shard_count > 1 && *set->index_path));
    size_t folder_size = (size_t)path_folder_size(set->index_path);
    for (size_t i = 0; i < set->shard_count; i++) {
        struct layout_shard *shard = &set->shards[i];
        shard->path = cursor_text(in, arena);
        shard->json = get_bytes(in, &shard->json_size);
        cursor_require(in, strncmp(shard->path, set->index_path, folder_size) == 0);
    }
}

static int parse_headers(struct layout *layout)
{
    VEC_EACH (set, &layout->sets) {
        for (size_t i = 0; i < set->shard_count; i++) {
            struct layout_shard *shard = &set->shards[i];
            int rc =
                safetensors_parse(&shard->header, &layout->arena, shard->json, shard->json_size);
            if (rc != CKPT_OK)
                return fail_within(rc == CKPT_ENOMEM ? rc : CKPT_ECORRUPT, "%s", shard->path);
        }
    }
    return CKPT_OK;
}

int layout_decode(struct layout *out, const void *bytes, size_t size)
{
    struct cursor in = cursor_over(bytes, size);
    uint64_t version = cursor_varint(&in, UINT64_MAX);
    if (version > LAYOUT_VERSION)
        return fail(CKPT_EVERSION, "written by a newer release of Chunkpoint");
    cursor_require(&in, version == LAYOUT_VERSION);
    out->lone_file = cursor_varint(&in, 1);
    TRY(get_paths(&out->executables, &in, &out->arena));
    TRY(get_paths(&out->empty_folders, &in, &out->arena));
    for (size_t left = cursor_varint(&in, CKPT_MAX_ENTRIES); left > 0 && !in.status; left--) {
        struct weight_set set = {0};
        get_set(&set, &in, &out->arena);
        TRY(VEC_PUSH(&out->sets, set));
    }
    TRY(cursor_finish(&in));
    return parse_headers(out);
}

void layout_free(struct layout *layout)
{
    VEC_EACH (set, &layout->sets)
        for (size_t i = 0; i < set->shard_count; i++)
            safetensors_header_free(&set->shards[i].header);
    VEC_FREE(&layout->sets);
    VEC_FREE(&layout->executables);
    VEC_FREE(&layout->empty_folders);
    arena_free(&layout->arena);
}
