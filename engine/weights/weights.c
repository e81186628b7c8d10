/* Opening safetensors in place, and listing what they hold. */
#include "engine/weights/weights.h"

#include "backends/storage.h"
#include "engine/files/local.h"
#include "engine/formats/json.h"
#include "engine/store/store.h"
#include "engine/tensor/entry.h"

#include <chunkpoint/bindings.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* A slip further down a path that starts well must not fetch a stranger's weights. */
static bool means_hub(const char *address, const char *on_hub)
{
    char first[128];
    struct stat status;
    if (!local_is_address(address) || !storage_accepts(on_hub))
        return false;
    snprintf(first, sizeof first, "%.*s", (int)strcspn(address, "/"), address);
    return lstat(first, &status) != 0 && errno == ENOENT;
}

static int open_source(ckpt_weights *weights, const char *address, int64_t timeout_ms)
{
    const char *on_hub = arena_format(&weights->arena, HUB_SCHEME "%s", address);
    if (!on_hub)
        return CKPT_ENOMEM;
    bool bare = means_hub(address, on_hub);
    weights->address = bare ? on_hub : on_hub + strlen(HUB_SCHEME);
    struct source_options options = {.skip_git = true, .timeout_ms = timeout_ms};
    int rc = source_open(&weights->scan.source, weights->address, &options);
    return rc != CKPT_OK && bare ? fail_within(rc, "%s is no local path, so tried the Hub", address)
                                 : rc;
}

static int add_tensors(ckpt_weights *weights, const char *prefix, const struct layout_shard *shard)
{
    VEC_EACH (tensor, &shard->header.tensors) {
        struct placed_tensor added = {
            .entry = {.name = *prefix ? arena_format(&weights->arena, "%s%s", prefix, tensor->name)
                                      : tensor->name,
                      .dtype = tensor->dtype,
                      .ndim = tensor->ndim,
                      .rank = CKPT_SHARED,
                      .shape = tensor->shape,
                      .size = tensor->size},
            .shard = weights->shards.count,
            .offset = SAFETENSORS_LENGTH_BYTES + shard->json_size + tensor->offset};
        TRY(added.entry.name ? VEC_PUSH(&weights->tensors, added) : CKPT_ENOMEM);
    }
    return VEC_PUSH(&weights->shards, weights_scan_parsed(&weights->scan, shard->path));
}

static int add_notes(struct buffer *json, struct map *known, const struct layout_shard *shard)
{
    VEC_EACH (note, &shard->header.notes) {
        if (map_get(known, note->key, strlen(note->key)))
            continue;
        TRY(map_mark(known, note->key, strlen(note->key)));
        buffer_printf(json, "%s", json->size > 1 ? "," : "");
        json_put_quoted(json, note->key);
        buffer_printf(json, ":%.*s", (int)note->quoted_size, note->quoted);
    }
    return CKPT_OK;
}

static int list_contents(ckpt_weights *weights, struct map *known_notes)
{
    buffer_printf(&weights->metadata, "{");
    VEC_EACH (set, &weights->scan.layout.sets) {
        for (size_t i = 0; i < set->shard_count; i++) {
            TRY(add_tensors(weights, set->prefix, &set->shards[i]));
            TRY(add_notes(&weights->metadata, known_notes, &set->shards[i]));
        }
    }
    buffer_printf(&weights->metadata, "}");
    VEC_SORT(&weights->tensors, entry_compare);
    for (size_t i = 1; i < weights->tensors.count; i++)
        if (entry_compare(&weights->tensors.items[i - 1], &weights->tensors.items[i]) == 0)
            return fail(CKPT_EINVAL, "%s: two files give tensor '%s': open one of them",
                        weights->address, weights->tensors.items[i].entry.name);
    return buffer_status(&weights->metadata);
}

static int open_weights(ckpt_weights *weights, const char *address,
                        const ckpt_weights_options *given)
{
    ckpt_weights_options options;
    TRY(options_copy(&options, sizeof options, given, "ckpt_weights_options"));
    TRY(flags_check(options.flags, CKPT_WEIGHTS_PICKLES));
    if (options.timeout_ms < 0)
        return fail(CKPT_EINVAL, "the timeout cannot be negative");
    TRY(open_source(weights, address,
                    options.timeout_ms ? options.timeout_ms : DEFAULT_TIMEOUT_MS));
    TRY(weights_scan_model(&weights->scan));
    if (weights->scan.pickles.count > 0 && !(options.flags & CKPT_WEIGHTS_PICKLES))
        return fail(CKPT_EPICKLED, "%s is in a format that only PyTorch reads", weights->address);
    struct map known_notes = {0};
    int rc = list_contents(weights, &known_notes);
    map_free(&known_notes);
    return rc;
}

int ckpt_weights_open(ckpt_weights **weights, const char *address,
                      const ckpt_weights_options *options)
{
    REQUIRE(weights);
    *weights = NULL;
    if (!address || !*address)
        return fail(CKPT_EINVAL, "no file or folder was named");
    ckpt_weights *opened = mem_alloc(1, sizeof *opened);
    if (!opened)
        return CKPT_ENOMEM;
    opened->references = 1;
    opened->owner = getpid();
    pthread_mutex_init(&opened->fetch_lock, NULL);
    int rc = open_weights(opened, address, options);
    if (rc == CKPT_OK)
        *weights = opened;
    else
        ckpt_weights_close(opened);
    return rc;
}

void ckpt_weights_close(ckpt_weights *weights)
{
    if (!weights || weights->owner != getpid() || --weights->references > 0)
        return;
    to_device_free(weights->shelf);
    weights_scan_free(&weights->scan);
    source_close(weights->scan.source);
    VEC_FREE(&weights->shards);
    VEC_FREE(&weights->tensors);
    buffer_free(&weights->metadata);
    arena_free(&weights->arena);
    pthread_mutex_destroy(&weights->fetch_lock);
    mem_free(weights);
}

size_t ckpt_weights_count(const ckpt_weights *weights)
{
    return weights ? weights->tensors.count : 0;
}

const ckpt_entry *ckpt_weights_entry(const ckpt_weights *weights, size_t index)
{
    return index < ckpt_weights_count(weights) ? &weights->tensors.items[index].entry : NULL;
}

const ckpt_entry *ckpt_weights_find(const ckpt_weights *weights, const char *name)
{
    ckpt_entry key = {.name = name, .rank = CKPT_SHARED};
    if (!name || ckpt_weights_count(weights) == 0)
        return NULL;
    return bsearch(&key, weights->tensors.items, weights->tensors.count,
                   sizeof(struct placed_tensor), entry_compare);
}

const char *ckpt_weights_metadata(const ckpt_weights *weights)
{
    return weights ? buffer_text(&weights->metadata) : NULL;
}
