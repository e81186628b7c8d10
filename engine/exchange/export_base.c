/* A base may hold a module under any prefix, and under its names in memory or those on disk. The
 * spelling and prefix that account for the most tensors count for all of them. */
#include "engine/exchange/export_base.h"

#include "base/text.h"
#include "engine/formats/cast.h"
#include "engine/formats/digest.h"
#include "engine/model/entry.h"
#include "engine/ops/inline.h"

#include <string.h>

#define FILE_BASE_BLOB "chunkpoint/base"
#define TREE_PREFIX "chunkpoint/tree/"

enum {
    FILE_BASE_MAX_BYTES = 1000000,
    LONGEST_CHAIN = 1000
};

/* ---- Opening ---- */

static int check_digest(const char *path, const char *saved, ckpt_op *op)
{
    char now[DIGEST_TEXT_SIZE];
    TRY(digest_weights(now, path, &op_meter(op)->cancel));
    return strcmp(now, saved) == 0
               ? CKPT_OK
               : fail(CKPT_EINVAL, "its weights have changed since the checkpoint was saved");
}

static int open_files(export_source *base, arena *memory, ckpt_checkpoint *user,
                      const ckpt_entry *blob, ckpt_op *op)
{
    char *text;
    TRY(export_read(&text, memory, user, blob, FILE_BASE_MAX_BYTES, op));
    json_t *note = json_loadb(text, blob->size, 0, NULL);
    const char *path = json_string_value(json_object_get(note, "path"));
    const char *sha256 = json_string_value(json_object_get(note, "sha256"));
    int rc = path && *path == '/' && sha256 ? CKPT_OK : fail_notes("base");
    if (rc == CKPT_OK) {
        rc = ckpt_weights_open(&base->weights, path, NULL);
        if (rc == CKPT_OK)
            rc = check_digest(path, sha256, op);
        if (rc != CKPT_OK)
            error_prefix("the base %s", path);
    }
    json_decref(note);
    return rc;
}

/* Gives NULL if `user` has no base. */
static int open_base(export_source **out, export_bases *bases, ckpt_checkpoint *user, ckpt_op *op)
{
    const char *address = ckpt_checkpoint_info(user)->base;
    const ckpt_entry *blob = ckpt_checkpoint_find(user, CKPT_BLOB, FILE_BASE_BLOB, CKPT_SHARED);
    *out = NULL;
    if ((!address && !blob) || bases->opened.count == LONGEST_CHAIN)
        return CKPT_OK;
    export_source *base = *out = arena_alloc(&bases->memory, 1, sizeof *base);
    TRY(base ? VEC_PUSH(&bases->opened, base) : CKPT_ENOMEM);
    if (blob)
        return open_files(base, &bases->memory, user, blob, op);
    int rc = ckpt_checkpoint_open(&base->checkpoint, checkpoint_store(user), address);
    return rc == CKPT_OK ? rc : fail_within(rc, "the base %s", address);
}

void export_bases_close(export_bases *bases)
{
    VEC_EACH (base, &bases->opened) {
        ckpt_checkpoint_close((*base)->checkpoint);
        ckpt_weights_close((*base)->weights);
    }
    VEC_FREE(&bases->opened);
    arena_free(&bases->memory);
}

/* ---- Matching ---- */

typedef enum spelling {
    IN_MODULE,     /* as in the module that was saved */
    IN_MODEL,      /* as in the model being exported, which may be a part of that */
    ON_DISK,       /* as it is being written */
    WITHOUT_TRUNK, /* likewise, by the model without its head */
    SPELLINGS
} spelling;

typedef struct guess {
    spelling how;
    const char *prefix;
    size_t votes;
} guess;

/* One module's search in one base. */
typedef struct search {
    tensor_choice *chosen;
    const model_view *view;
    const frozen_tensor *sample; /* any tensor of the module */
    const export_source *base;
    VEC(guess *) guesses;
    arena memory;
} search;

static bool is_lacking(const chosen_tensor *tensor)
{
    return tensor->frozen && !tensor->source;
}

static bool same_module(const frozen_tensor *a, const frozen_tensor *b)
{
    return a->module_size == b->module_size &&
           memcmp(a->entry.name, b->entry.name, a->module_size) == 0;
}

static bool is_sought(const search *state, const chosen_tensor *tensor)
{
    return is_lacking(tensor) && same_module(tensor->frozen, state->sample);
}

static const char *spell(const search *state, const chosen_tensor *tensor, spelling how)
{
    const char *stored = tensor->frozen->entry.name, *written = tensor->written.name;
    if (how == IN_MODULE || !state->view->node)
        return stored + tensor->frozen->module_size;
    if (how == IN_MODEL)
        return stored + strlen(state->view->prefix);
    const char *trunk = json_string_value(json_object_get(state->view->node, "trunk"));
    bool cut = how == WITHOUT_TRUNK && trunk && text_starts_with(written, trunk);
    return cut ? written + strlen(trunk) : written;
}

static int vote(search *state, map *tally, spelling how, const char *name, size_t prefix_size)
{
    guess *found = map_get(tally, name, prefix_size);
    if (!found) {
        guess added = {how, arena_format(&state->memory, "%.*s", (int)prefix_size, name), 0};
        found = arena_copy(&state->memory, &added, sizeof added);
        TRY(found && added.prefix ? map_put(tally, name, prefix_size, found) : CKPT_ENOMEM);
        TRY(VEC_PUSH(&state->guesses, found));
    }
    found->votes++;
    return CKPT_OK;
}

static int count_votes(search *state, spelling how, map *sought, map *tally)
{
    VEC_EACH (tensor, state->chosen) {
        const char *name = is_sought(state, tensor) ? spell(state, tensor, how) : NULL;
        if (name)
            TRY(map_mark(sought, name, strlen(name)));
    }
    for (size_t i = 0; i < export_source_count(state->base); i++) {
        const ckpt_entry *entry = export_source_entry(state->base, i);
        if (entry->kind != CKPT_TENSOR || entry->rank != CKPT_SHARED)
            continue;
        for (const char *at = entry->name; *at; at++)
            if ((at == entry->name || at[-1] == '.' || at[-1] == '/') &&
                map_get(sought, at, strlen(at)))
                TRY(vote(state, tally, how, entry->name, (size_t)(at - entry->name)));
    }
    return CKPT_OK;
}

static bool was_saved_from_memory(const export_source *base)
{
    for (size_t i = 0; base->checkpoint && i < export_source_count(base); i++)
        if (text_starts_with(export_source_entry(base, i)->name, TREE_PREFIX))
            return true;
    return false;
}

/* Among equals, the module's own prefix comes first, and then none. */
static size_t score(const search *state, const guess *each)
{
    size_t size = strlen(each->prefix);
    bool own = size == state->sample->module_size &&
               text_starts_with(state->sample->entry.name, each->prefix);
    return each->votes * 3 + (own ? 2 : size == 0);
}

static int best_guess(const guess **best, search *state)
{
    spelling first = was_saved_from_memory(state->base) ? IN_MODULE : ON_DISK;
    for (unsigned i = 0; i < SPELLINGS; i++) {
        map sought = {0}, tally = {0};
        int rc = count_votes(state, (first + i) % SPELLINGS, &sought, &tally);
        map_free(&sought);
        map_free(&tally);
        TRY(rc);
    }
    const guess *rival = *best = NULL;
    VEC_EACH (each, &state->guesses) {
        if (!*best || score(state, *each) > score(state, *best)) {
            *best = *each;
            rival = NULL;
        } else if (score(state, *each) == score(state, *best) && (*each)->how == (*best)->how) {
            rival = *each;
        }
    }
    if (rival)
        return fail(CKPT_EINVAL, "the base could hold '%s' under '%s' or under '%s'",
                    state->sample->entry.name, (*best)->prefix, rival->prefix);
    return CKPT_OK;
}

static const ckpt_entry *look_up(const search *state, const char *prefix, const char *name)
{
    char whole[CKPT_MAX_NAME_BYTES + 1];
    bool fits = name && (size_t)snprintf(whole, sizeof whole, "%s%s", prefix, name) < sizeof whole;
    return fits ? export_source_find(state->base, whole) : NULL;
}

static int take(const search *state, chosen_tensor *tensor, const guess *chosen)
{
    const ckpt_entry *found = look_up(state, chosen->prefix, spell(state, tensor, chosen->how));
    const json_t *tied = tensor->frozen->tied;
    for (size_t i = 0; !found && i < json_array_size(tied); i++)
        found = look_up(state, chosen->prefix, json_string_value(json_array_get(tied, i)));
    if (!found)
        return CKPT_OK;
    const ckpt_entry *saved = &tensor->frozen->entry;
    const header_tensor *written = &tensor->written;
    if (!entry_same_shape(found, saved->ndim, saved->shape)) {
        /* What is cut from one tensor in memory is several on disk. */
        if (chosen->how < ON_DISK || !entry_same_shape(found, written->ndim, written->shape))
            return fail(CKPT_EINVAL, "'%s' has the shape %s, but %s in the base", saved->name,
                        shape_label(saved->ndim, saved->shape).text,
                        shape_label(found->ndim, found->shape).text);
        tensor->first = 0;
    }
    if (found->dtype != written->dtype &&
        !(cast_supports(found->dtype) && cast_supports(written->dtype)))
        return fail(CKPT_EINVAL, "'%s' is %s, but %s in the base", saved->name,
                    ckpt_dtype_name(saved->dtype), ckpt_dtype_name(found->dtype));
    tensor->entry = found;
    tensor->source = state->base;
    return CKPT_OK;
}

static int search_module(search *state)
{
    const guess *best;
    TRY(best_guess(&best, state));
    VEC_EACH (tensor, state->chosen)
        if (best && is_sought(state, tensor))
            TRY(take(state, tensor, best));
    return CKPT_OK;
}

static int search_base(tensor_choice *chosen, const model_view *view, const export_source *base)
{
    map searched = {0};
    int rc = CKPT_OK;
    for (size_t i = 0; i < chosen->count && rc == CKPT_OK; i++) {
        const frozen_tensor *sample = chosen->items[i].frozen;
        if (!is_lacking(&chosen->items[i]) ||
            map_get(&searched, sample->entry.name, sample->module_size))
            continue;
        search state = {.chosen = chosen, .view = view, .sample = sample, .base = base};
        rc = map_mark(&searched, sample->entry.name, sample->module_size);
        if (rc == CKPT_OK)
            rc = search_module(&state);
        VEC_FREE(&state.guesses);
        arena_free(&state.memory);
    }
    map_free(&searched);
    return rc;
}

static size_t count_lacking(const char **first, const tensor_choice *chosen)
{
    size_t count = 0;
    VEC_EACH (tensor, chosen)
        if (is_lacking(tensor) && count++ == 0)
            *first = tensor->frozen->entry.name;
    return count;
}

int export_bases_fill(export_bases *bases, tensor_choice *chosen, ckpt_checkpoint *checkpoint,
                      const model_view *view, ckpt_op *op)
{
    const char *first = NULL;
    size_t count;
    for (ckpt_checkpoint *user = checkpoint; (count = count_lacking(&first, chosen)) > 0;) {
        export_source *base = NULL;
        if (user)
            TRY(open_base(&base, bases, user, op));
        if (!base)
            return fail(CKPT_ENOTFOUND,
                        "the checkpoint holds only what was trained, and %s '%s' (%zu lacking in "
                        "all). The format safetensors gives what it holds",
                        bases->opened.count ? "its base lacks" : "names no base to supply", first,
                        count);
        TRY(search_base(chosen, view, base));
        user = base->checkpoint;
    }
    return CKPT_OK;
}
