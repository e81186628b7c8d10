/* Finding frozen tensors in a base. If the save compared a tensor with the base's, its notes say
 * where that is. Any other is searched for by name.
 *
 * A base may hold a module under any prefix, or only a part of the module, and under its names in
 * memory, those without PEFT's wrappers, or those that transformers gives it on disk. Each tensor
 * votes for every mapping under which the base has its name, and the winner counts for all. */
#include "engine/weights/base_match.h"

#include "base/text.h"
#include "engine/formats/cast.h"
#include "engine/tensor/entry.h"

#include <chunkpoint/bindings.h>
#include <string.h>

#define TREE_PREFIX DESCRIPTION_PREFIX "tree/"

/* ---- Name variants ---- */

/* In the order in which they win among equals, for a base that was saved from memory. */
enum name_variant_kind {
    IN_MEMORY,
    UNWRAPPED,
    ON_DISK,
    WITHOUT_TRUNK, /* on disk, by the model without its head */
    VARIANT_KINDS
};

/* One way in which a base may call a tensor, or a part of it. */
struct name_variant {
    size_t tensor;
    enum name_variant_kind kind;
    const char *cut; /* what it leaves off the start of the tensor's name in the module */
    const char *name;
    uint64_t first;            /* the element that the part starts at */
    bool may_follow;           /* whether the base may put a prefix before it */
    struct name_variant *next; /* of the same name */
};

struct name_mapping {
    enum name_variant_kind kind;
    const char *cut, *prefix;
    size_t votes;
};

/* One module's search in one base. */
struct search {
    const struct model_notes *notes;
    const struct frozen_tensor *sample; /* any tensor of the module */
    struct base_match *matches;
    const struct map *held; /* the base's tensors by name */
    VEC(struct name_variant *) variants;
    struct map by_name;
    VEC(struct name_mapping *) mappings;
    struct map mappings_by_key;
    struct arena scratch, *arena;
};

static void remove_part(char *name, const char *wrapper)
{
    size_t size = strlen(wrapper);
    for (char *at = name; (at = strstr(at, wrapper));)
        if (at == name || at[-1] == '.')
            memmove(at, at + size, strlen(at + size) + 1);
        else
            at++;
}

void ckpt_name_unwrap(char *name)
{
    static const char *const wrappers[] = {"base_model.model.", "base_layer.", "original_module.",
                                           "token_adapter."};
    for (size_t i = 0; name && i < COUNT_OF(wrappers); i++)
        remove_part(name, wrappers[i]);
}

static bool same_module(const struct frozen_tensor *a, const struct frozen_tensor *b)
{
    return a->module_size == b->module_size &&
           memcmp(a->entry.name, b->entry.name, a->module_size) == 0;
}

static bool is_sought(const struct search *search, const struct frozen_tensor *tensor)
{
    return tensor && !tensor->base && same_module(tensor, search->sample) &&
           !search->matches[tensor - search->notes->frozen.items].count;
}

static int add_variant(struct search *search, struct name_variant variant)
{
    variant.next = map_get(&search->by_name, variant.name, strlen(variant.name));
    struct name_variant *added = arena_copy(&search->scratch, &variant, sizeof variant);
    TRY(added && variant.cut ? VEC_PUSH(&search->variants, added) : CKPT_ENOMEM);
    return map_put(&search->by_name, variant.name, strlen(variant.name), added);
}

static bool is_model_prefix(struct search *search, const char *cut)
{
    const char *prefix = arena_format(&search->scratch, "%.*s%s", (int)search->sample->module_size,
                                      search->sample->entry.name, cut);
    return prefix && json_object_get(json_object_get(search->notes->root, "models"), prefix);
}

/* A base may be only a part of the module. Unless that part is a model, the name alone is too weak
 * a sign, and it counts only where a checksum shows that the values are compared. */
static int add_variants_from_memory(struct search *search, size_t index, const char *name)
{
    bool is_compared = search->notes->frozen.items[index].has_checksum;
    for (const char *at = name; *at; at++) {
        if (at != name && at[-1] != '.')
            continue;
        const char *cut = arena_format(&search->scratch, "%.*s", (int)(at - name), name);
        char *plain = arena_strdup(&search->scratch, at);
        if (!cut || !plain)
            return CKPT_ENOMEM;
        bool is_whole = at == name || is_model_prefix(search, cut);
        if (!is_whole && !is_compared)
            continue;
        ckpt_name_unwrap(plain);
        TRY(add_variant(search,
                        (struct name_variant){index, IN_MEMORY, cut, at, 0, is_whole, NULL}));
        TRY(add_variant(search,
                        (struct name_variant){index, UNWRAPPED, cut, plain, 0, is_whole, NULL}));
    }
    return CKPT_OK;
}

static int add_variants_from_disk(struct search *search, const char *prefix, const json_t *node)
{
    const char *trunk = json_string_value(json_object_get(node, "trunk")), *written;
    const json_t *from;
    json_t *weights = json_object_get(json_object_get(node, "weights"), "model");
    json_object_foreach (weights, written, from) {
        const char *member =
            json_string_value(json_is_array(from) ? json_array_get(from, 0) : from);
        const char *name = arena_format(&search->scratch, "%s%s", prefix, member ? member : "");
        if (!name)
            return CKPT_ENOMEM;
        const struct frozen_tensor *tensor = notes_find_frozen(search->notes, name);
        if (!is_sought(search, tensor) || strlen(prefix) < tensor->module_size)
            continue;
        struct name_variant own = {.tensor = (size_t)(tensor - search->notes->frozen.items),
                                   .kind = ON_DISK,
                                   .cut = prefix + tensor->module_size,
                                   .name = written,
                                   .may_follow = true,
                                   .first = (uint64_t)json_integer_value(json_array_get(from, 1))};
        TRY(add_variant(search, own));
        own.kind = WITHOUT_TRUNK;
        own.name += trunk && text_starts_with(written, trunk) ? strlen(trunk) : 0;
        TRY(add_variant(search, own));
    }
    return CKPT_OK;
}

static int add_all_variants(struct search *search)
{
    VEC_EACH (tensor, &search->notes->frozen)
        if (is_sought(search, tensor))
            TRY(add_variants_from_memory(search, (size_t)(tensor - search->notes->frozen.items),
                                         tensor->entry.name + tensor->module_size));
    const char *prefix;
    json_t *node;
    json_object_foreach (json_object_get(search->notes->root, "models"), prefix, node) {
        const json_t *adapted = json_object_get(node, "base");
        TRY(add_variants_from_disk(search, prefix, adapted ? adapted : node));
    }
    return CKPT_OK;
}

/* ---- Voting ---- */

static int vote(struct search *search, const struct name_variant *own, const char *name,
                size_t prefix_size)
{
    char key[2 * CKPT_MAX_NAME_BYTES + 8];
    int size = snprintf(key, sizeof key, "%d%s%c%.*s", (int)own->kind, own->cut, '\0',
                        (int)prefix_size, name);
    if (size < 0 || (size_t)size >= sizeof key)
        return CKPT_OK;
    struct name_mapping *mapping = map_get(&search->mappings_by_key, key, (size_t)size);
    if (!mapping) {
        struct name_mapping added = {
            own->kind, own->cut, arena_format(&search->scratch, "%.*s", (int)prefix_size, name), 0};
        mapping = arena_copy(&search->scratch, &added, sizeof added);
        TRY(mapping && added.prefix ? map_put(&search->mappings_by_key, key, (size_t)size, mapping)
                                    : CKPT_ENOMEM);
        TRY(VEC_PUSH(&search->mappings, mapping));
    }
    mapping->votes++;
    return CKPT_OK;
}

/* Names are not cut on both sides, except at a model's own prefix: every layer has a "weight". */
static int count_votes(struct search *search, const ckpt_entry *entry)
{
    for (const char *at = entry->name; *at; at++) {
        if (at != entry->name && at[-1] != '.' && at[-1] != '/')
            continue;
        for (struct name_variant *own = map_get(&search->by_name, at, strlen(at)); own;
             own = own->next)
            if (own->first == 0 && (at == entry->name || own->may_follow))
                TRY(vote(search, own, entry->name, (size_t)(at - entry->name)));
    }
    return CKPT_OK;
}

/* Among equals, whole names come first; then the module's own prefix, and then none. */
static size_t score(const struct search *search, const struct name_mapping *mapping,
                    enum name_variant_kind first)
{
    size_t size = strlen(mapping->prefix);
    bool is_own = size == search->sample->module_size &&
                  text_starts_with(search->sample->entry.name, mapping->prefix);
    size_t place = (mapping->votes * 2 + !*mapping->cut) * 3 + (is_own ? 2 : size == 0);
    return place * VARIANT_KINDS + (first + VARIANT_KINDS - 1 - mapping->kind) % VARIANT_KINDS;
}

static int choose_mapping(const struct name_mapping **best, struct search *search,
                          const struct base_contents *base)
{
    enum name_variant_kind first = ON_DISK;
    for (size_t i = 0; i < base->count; i++) {
        const ckpt_entry *entry = base->entries[i];
        if (text_starts_with(entry->name, TREE_PREFIX))
            first = IN_MEMORY;
        if (entry->kind == CKPT_TENSOR && entry->rank == CKPT_SHARED)
            TRY(count_votes(search, entry));
    }
    const struct name_mapping *rival = *best = NULL;
    VEC_EACH (mapping, &search->mappings) {
        if (!*best || score(search, *mapping, first) > score(search, *best, first)) {
            *best = *mapping;
            rival = NULL;
        } else if (score(search, *mapping, first) == score(search, *best, first)) {
            rival = *mapping;
        }
    }
    if (rival && strcmp(rival->prefix, (*best)->prefix) == 0)
        return fail(CKPT_EINVAL, "the base could be '%.*s%s' or '%.*s%s'",
                    (int)search->sample->module_size, search->sample->entry.name, (*best)->cut,
                    (int)search->sample->module_size, search->sample->entry.name, rival->cut);
    if (rival)
        return fail(CKPT_EINVAL, "the base could hold '%s' under '%s' or under '%s'",
                    search->sample->entry.name, (*best)->prefix, rival->prefix);
    return CKPT_OK;
}

/* ---- Taking ---- */

static const ckpt_entry *look_up(const struct map *held, const char *prefix, const char *name)
{
    char whole[CKPT_MAX_NAME_BYTES + 1];
    bool fits = name && (size_t)snprintf(whole, sizeof whole, "%s%s", prefix, name) < sizeof whole;
    return fits ? map_get(held, whole, strlen(whole)) : NULL;
}

static int check_fit(struct base_match *match, const ckpt_entry *sought, struct arena *arena)
{
    const ckpt_entry *entry = match->entries[0];
    uint64_t bytes = 0;
    bool is_alike = true;
    for (size_t i = 0; i < match->count; i++) {
        bytes += match->entries[i]->size;
        is_alike &= match->entries[i]->dtype == entry->dtype;
    }
    bool is_as_large = bytes * 8 / ckpt_dtype_bits(entry->dtype) ==
                       sought->size * 8 / ckpt_dtype_bits(sought->dtype);
    if (match->count == 1 ? !entry_same_shape(entry, sought->ndim, sought->shape) : !is_as_large)
        match->mismatch = arena_format(arena, "'%s' has the shape %s, but %s%s in the base",
                                       sought->name, shape_label(sought->ndim, sought->shape).text,
                                       match->count > 1 ? "parts of " : "",
                                       shape_label(entry->ndim, entry->shape).text);
    else if (!is_alike || (entry->dtype != sought->dtype &&
                           !(cast_supports(entry->dtype) && cast_supports(sought->dtype))))
        match->mismatch =
            arena_format(arena, "'%s' is %s, but %s in the base", sought->name,
                         ckpt_dtype_name(sought->dtype), ckpt_dtype_name(entry->dtype));
    else
        return CKPT_OK;
    return match->mismatch ? CKPT_OK : CKPT_ENOMEM;
}

static int compare_variants(const void *a, const void *b)
{
    const struct name_variant *x = *(struct name_variant *const *)a,
                              *y = *(struct name_variant *const *)b;
    return x->tensor != y->tensor ? COMPARE(x->tensor, y->tensor) : COMPARE(x->first, y->first);
}

static int take_parts(struct search *search, struct name_variant *const *parts, size_t count,
                      const char *prefix)
{
    const ckpt_entry **entries = arena_alloc(search->arena, count, sizeof(void *));
    if (!entries)
        return CKPT_ENOMEM;
    size_t taken = 0;
    for (size_t i = 0; i < count; i++) {
        if (taken > 0 && parts[i]->first == parts[i - 1]->first)
            continue; /* the same elements under a second name */
        entries[taken] = look_up(search->held, prefix, parts[i]->name);
        if (!entries[taken++])
            return CKPT_OK;
    }
    search->matches[parts[0]->tensor] = (struct base_match){entries, taken, NULL};
    return CKPT_OK;
}

/* A file has tied tensors under only one of their names. */
static int take_tied(struct search *search, const struct frozen_tensor *tensor)
{
    const struct frozen_tensor *all = search->notes->frozen.items;
    for (size_t i = 0; is_sought(search, tensor) && i < json_array_size(tensor->tied); i++) {
        const char *other = json_string_value(json_array_get(tensor->tied, i));
        const char *name = arena_format(&search->scratch, "%.*s%s", (int)tensor->module_size,
                                        tensor->entry.name, other ? other : "");
        if (!name)
            return CKPT_ENOMEM;
        const struct frozen_tensor *twin = notes_find_frozen(search->notes, name);
        if (twin)
            search->matches[tensor - all] = search->matches[twin - all];
    }
    return CKPT_OK;
}

static int search_module(struct search *search, const struct base_contents *base)
{
    const struct name_mapping *best;
    TRY(add_all_variants(search));
    TRY(choose_mapping(&best, search, base));
    size_t count = 0;
    struct name_variant **chosen = search->variants.items;
    VEC_EACH (variant, &search->variants)
        if (best && (*variant)->kind == best->kind && strcmp((*variant)->cut, best->cut) == 0)
            chosen[count++] = *variant;
    sort_items(chosen, count, sizeof(void *), compare_variants);
    for (size_t i = 0, end = 0; i < count; i = end) {
        while (end < count && chosen[end]->tensor == chosen[i]->tensor)
            end++;
        TRY(take_parts(search, chosen + i, end - i, best->prefix));
    }
    VEC_EACH (tensor, &search->notes->frozen)
        TRY(take_tied(search, tensor));
    return CKPT_OK;
}

static int take_noted(struct base_match *match, const json_t *note, const struct map *held,
                      struct arena *arena)
{
    const json_t *names = json_object_get(note, "names");
    size_t count = json_array_size(names);
    const ckpt_entry **entries = arena_alloc(arena, count, sizeof(void *));
    if (!entries)
        return CKPT_ENOMEM;
    for (size_t i = 0; i < count; i++)
        if (!(entries[i] = look_up(held, "", json_string_value(json_array_get(names, i)))))
            return CKPT_OK;
    *match = (struct base_match){entries, count, NULL};
    return CKPT_OK;
}

static int match_each(struct search *common, const bool *wanted, const struct base_contents *base,
                      struct map *searched)
{
    const struct model_notes *notes = common->notes;
    for (size_t i = 0; i < notes->frozen.count; i++) {
        const struct frozen_tensor *tensor = &notes->frozen.items[i];
        const json_t *depth = json_object_get(tensor->base, "depth");
        if (common->matches[i].count || (wanted && !wanted[i]))
            continue;
        if (depth && json_integer_value(depth) == base->depth)
            TRY(take_noted(&common->matches[i], tensor->base, common->held, common->arena));
        if (tensor->base || map_get(searched, tensor->entry.name, tensor->module_size))
            continue;
        TRY(map_mark(searched, tensor->entry.name, tensor->module_size));
        struct search search = *common;
        search.sample = tensor;
        int rc = search_module(&search, base);
        VEC_FREE(&search.variants);
        VEC_FREE(&search.mappings);
        map_free(&search.by_name);
        map_free(&search.mappings_by_key);
        arena_free(&search.scratch);
        TRY(rc);
    }
    for (size_t i = 0; i < notes->frozen.count; i++)
        if (common->matches[i].count)
            TRY(check_fit(&common->matches[i], &notes->frozen.items[i].entry, common->arena));
    return CKPT_OK;
}

int base_match_all(struct base_match *matches, const struct model_notes *notes, const bool *wanted,
                   const struct base_contents *base, struct arena *arena)
{
    struct map held = {0}, searched = {0};
    int rc = CKPT_OK;
    for (size_t i = 0; i < base->count && rc == CKPT_OK; i++) {
        const ckpt_entry *entry = base->entries[i];
        if (entry->kind == CKPT_TENSOR && entry->rank == CKPT_SHARED)
            rc = map_put(&held, entry->name, strlen(entry->name), entry);
    }
    struct search common = {.notes = notes, .matches = matches, .held = &held, .arena = arena};
    if (rc == CKPT_OK)
        rc = match_each(&common, wanted, base, &searched);
    map_free(&held);
    map_free(&searched);
    return rc;
}
