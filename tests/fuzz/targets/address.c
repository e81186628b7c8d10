/* One text, as every kind of address: a store's, a checkpoint's, an endpoint's and an object's. */
#include "backends/hub/internal.h"
#include "backends/key.h"
#include "backends/path.h"
#include "backends/posix/posix.h"
#include "backends/registry.h"
#include "backends/s3/internal.h"
#include "backends/s3/s3.h"
#include "base/text.h"
#include "engine/log/snapshot.h"
#include "engine/state/refs.h"
#include "tests/fuzz/harness/sample.h"

static void seed(struct buffer_list *seeds)
{
    static const char *const texts[] = {
        "file://localhost/runs/a%20b",
        "s3://bucket/runs/é/",
        "hf://datasets/org/repo@refs/pr/1/a/b",
        "hf://org/repo@a%2Fb/model.safetensors",
        "https://[::1]:9000/path/",
        "run@3",
        "run@first",
        "run@best:loss:max",
        "run@best",
        "run",
    };
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        seeds_add_text(seeds, texts[i]);
    struct uid save = {{0xab}};
    seeds_add_text(seeds, key_of_pack((struct pack_id){save, 1, 2}).text);
    seeds_add_text(seeds, key_of_part(save, 3).text);
    seeds_add_text(seeds, key_of_heartbeat(save, 4).text);
    seeds_add_text(seeds, key_of_lease(save, save, 5).text);
    seeds_add_text(seeds, key_of_record(12345).text);
    seeds_add_text(seeds, key_of_snapshot(128).text);
}

/* Opening makes no request. A canonical address is its own. */
static bool check_s3(const char *text)
{
    ckpt_backend_traits first = {0}, second = {0};
    void *store, *again;
    if (s3_ops.open(&store, &first, text, NULL, NULL) != CKPT_OK)
        return false;
    require(key_check_prefix(((struct s3_store *)store)->root) != CKPT_EINVAL);
    require_ok(s3_ops.open(&again, &second, first.address, NULL, NULL));
    require(strcmp(first.address, second.address) == 0);
    s3_ops.close(store);
    s3_ops.close(again);
    return true;
}

/* The revision and the path name files in the cache, so they must not lead out of it. */
static bool check_hub(struct arena *arena, const char *text)
{
    struct hub_address first, second;
    if (hub_address_parse(&first, arena, text) != CKPT_OK)
        return false;
    require(key_is_valid(first.id) && key_is_valid(first.revision));
    require(!*first.path || key_is_valid(first.path));
    require_ok(
        hub_address_parse(&second, arena, arena_format(arena, "%s/%s", first.name, first.path)));
    require(strcmp(first.type, second.type) == 0 && strcmp(first.id, second.id) == 0);
    require(strcmp(first.revision, second.revision) == 0 && strcmp(first.path, second.path) == 0);
    return true;
}

static bool check_store(struct arena *arena, const char *text)
{
    struct backend backend;
    char path[PATH_MAX];
    hub_is_bare_address(text);
    if (registry_resolve(&backend, text) != CKPT_OK)
        return false;
    if (backend.ops.open == s3_ops.open)
        return check_s3(text);
    if (backend.ops.open == hub_ops.open)
        return check_hub(arena, text);
    return path_as_spelled(path, text) == CKPT_OK && *path == '/';
}

static bool check_url(struct arena *arena, const char *text)
{
    struct buffer encoded = {0};
    url_encode(&encoded, text);
    char *copy = arena_strdup(arena, buffer_text(&encoded)), shown[URL_SHOWN_SIZE];
    buffer_free(&encoded);
    require(url_decode(copy, true) && strcmp(copy, text) == 0);
    url_decode(copy, true);
    url_shown(shown, text);
    struct aws_endpoint endpoint;
    return aws_endpoint_parse(&endpoint, arena, text, "it") == CKPT_OK;
}

static bool check_ref(const char *text)
{
    static struct state state;
    if (state.number == 0) {
        const struct sample_objects *sample = sample_store();
        objects_clear();
        VEC_EACH (object, sample)
            if (key_snapshot_number(object->key))
                objects_put(object->key, &object->bytes);
        require_ok(snapshot_read(&state, objects_storage(), NULL));
    }
    struct resolved_ref resolved;
    if (refs_resolve(&resolved, &state, text, 0) != CKPT_OK)
        return false;
    require(text_starts_with(text, resolved.run->name) && checkpoint_exists(resolved.checkpoint));
    return true;
}

static bool run(ckpt_bytes input)
{
    char *text = fuzz_text(input);
    struct arena arena = {0};
    bool valid = key_parse_save_object(text).kind != SAVE_FOREIGN;
    valid |= key_record_number(text) || key_snapshot_number(text);
    valid |= key_parse_lease(&(struct uid){0}, &(int64_t){0}, text);
    valid |= check_store(&arena, text);
    valid |= check_url(&arena, text);
    valid |= check_ref(text);
    require(!key_is_valid(text) || key_check_prefix(text) == CKPT_OK);
    text_make_printable(text);
    require(text_is_utf8(text) && !text_has_control(text));
    arena_free(&arena);
    mem_free(text);
    return valid;
}

const struct fuzz_target fuzz_address = {"address", seed, run};
