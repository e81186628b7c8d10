/* Parsing hf:// addresses as huggingface_hub does. No I/O. */
#include "backends/hub/internal.h"

#include "backends/key.h"
#include "base/text.h"

#include <string.h>

#define SCHEME "hf://"
#define WORD "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

/* The size of the owner's or the repository's name that starts `text`, or 0. "--" joins the two in
 * the cache, so neither may hold it. */
static size_t name_size(const char *text)
{
    size_t size = strspn(text, WORD "-.");
    bool valid = strspn(text, WORD) > 0 && size <= 96 && !memmem(text, size, "--", 2) &&
                 !memmem(text, size, "..", 2);
    return valid ? size : 0;
}

static const char *take_type(struct hub_address *out, const char *text)
{
    static const char *const types[] = {"model", "dataset", "space"};
    out->type = types[0];
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        if (text_starts_with(text, types[i]) && text_starts_with(text + strlen(types[i]), "s/")) {
            out->type = types[i];
            return text + strlen(types[i]) + 2;
        }
    }
    return text;
}

/* Pull requests and converted branches keep their slashes; other revisions spell them %2F. */
static size_t revision_size(const char *text)
{
    size_t fixed = text_starts_with(text, "refs/pr/")        ? strlen("refs/pr/")
                   : text_starts_with(text, "refs/convert/") ? strlen("refs/convert/")
                                                             : 0;
    return fixed + strcspn(text + fixed, "/");
}

static int take_revision_and_path(struct hub_address *out, struct arena *arena, const char *rest)
{
    int size = *rest == '@' ? 1 + (int)revision_size(rest + 1) : 0;
    char *revision =
        size ? arena_format(arena, "%.*s", size - 1, rest + 1) : arena_strdup(arena, "main");
    char *path = arena_strdup(arena, rest + size + (rest[size] == '/'));
    out->name = arena_format(arena, SCHEME "%s%.*s", out->web_path,
                             revision && strcmp(revision, "main") != 0 ? size : 0, rest);
    if (!revision || !path || !out->name)
        return CKPT_ENOMEM;
    for (size_t end = strlen(path); end > 0 && path[end - 1] == '/';)
        path[--end] = '\0';
    out->revision = revision;
    out->path = path;
    if (!url_decode(revision, false) || !key_is_valid(revision))
        return fail(CKPT_EINVAL, "a branch, tag or commit must follow the @");
    return *path ? key_check(path) : CKPT_OK;
}

static int parse(struct hub_address *out, struct arena *arena, const char *text)
{
    if (text_starts_with(text, "buckets/"))
        return fail(CKPT_EUNSUPPORTED, "buckets cannot be read, only repositories");
    const char *id = take_type(out, text);
    size_t owner = name_size(id), name = owner && id[owner] == '/' ? name_size(id + owner + 1) : 0;
    const char *rest = name ? id + owner + 1 + name : NULL;
    if (!rest || !strchr("@/", *rest))
        return fail(CKPT_EINVAL, "not a Hub address: write hf://ORG/REPO[@REVISION][/PATH]");
    out->id = arena_format(arena, "%.*s", (int)(rest - id), id);
    if (!out->id)
        return CKPT_ENOMEM;
    bool plain = strcmp(out->type, "model") == 0;
    out->web_path = plain ? out->id : arena_format(arena, "%ss/%s", out->type, out->id);
    return out->web_path ? take_revision_and_path(out, arena, rest) : CKPT_ENOMEM;
}

int hub_address_parse(struct hub_address *out, struct arena *arena, const char *text)
{
    const char *mark = strstr(text, "://");
    int rc = parse(out, arena, mark ? mark + 3 : text);
    return rc == CKPT_OK ? rc : fail_within(rc, "%s", text);
}

bool hub_is_bare_address(const char *text)
{
    struct hub_address address;
    struct arena arena = {0};
    int rc = parse(&address, &arena, text);
    arena_free(&arena);
    return rc == CKPT_OK;
}
