/* The environment variables of huggingface_hub, read when a repository is opened. */
#include "backends/hub/internal.h"

#include "backends/expand.h"
#include "base/text.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum {
    LONGEST_TOKEN = 8192,
    LONGEST_STALL_S = 24 * 3600
};

/* NULL for a variable that is empty. */
static const char *variable(const char *name)
{
    const char *value = secure_getenv(name);
    return value && *value ? value : NULL;
}

static const char *either(const char *name, const char *other_name)
{
    return variable(name) ? variable(name) : variable(other_name);
}

static bool is_true(const char *value)
{
    static const char *const words[] = {"1", "on", "yes", "true"};
    for (size_t i = 0; value && i < COUNT_OF(words); i++)
        if (strcasecmp(value, words[i]) == 0)
            return true;
    return false;
}

/* `given`, or else `name` in `folder`, with ~ and variables expanded. NULL stands for no memory. */
static const char *choose_path(struct arena *arena, const char *given, const char *folder,
                               const char *name)
{
    if (!given && folder)
        given = arena_format(arena, "%s/%s", folder, name);
    const char *path = given ? expand_home(arena, given) : NULL;
    return path ? expand_variables(arena, path) : NULL;
}

int hub_settings_keep_token(struct hub_settings *out, struct arena *arena, const char *text,
                            const char *source)
{
    text += text_starts_with(text, "\xef\xbb\xbf") ? 3 : 0;
    text += strspn(text, " \t\r\n");
    size_t size = strcspn(text, " \t\r\n");
    if (size == 0)
        return CKPT_OK;
    out->token = arena_format(arena, "%.*s", (int)size, text);
    out->token_source = source;
    if (!out->token)
        return CKPT_ENOMEM;
    if (text[size + strspn(text + size, " \t\r\n")] || text_has_control(out->token) ||
        !text_is_utf8(out->token))
        return fail(CKPT_EINVAL, "%s must hold one Hub token as UTF-8 text, and nothing else",
                    source);
    return CKPT_OK;
}

static int read_token(struct hub_settings *out, struct arena *arena, const char *home)
{
    if (is_true(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN")))
        return CKPT_OK;
    const char *name = variable("HF_TOKEN") ? "HF_TOKEN" : "HUGGING_FACE_HUB_TOKEN";
    const char *given = variable(name);
    if (given)
        return hub_settings_keep_token(out, arena, given, name);
    const char *path = choose_path(arena, variable("HF_TOKEN_PATH"), home, "token");
    if (!path)
        return CKPT_ENOMEM;
    out->token_is_in_file = true;
    char text[LONGEST_TOKEN];
    int error = hub_read_text(text, sizeof text, path);
    if (error == ENOENT || error == ENOTDIR)
        return CKPT_OK;
    return error ? fail_errno(error, "cannot read the Hub token in %s", path)
                 : hub_settings_keep_token(out, arena, text, path);
}

static int read_endpoint(struct hub_settings *out, struct arena *arena)
{
    const char *given = variable("HF_ENDPOINT");
    char *endpoint = arena_strdup(arena, given ? given : "https://huggingface.co");
    if (!endpoint)
        return CKPT_ENOMEM;
    if (strncasecmp(endpoint, "http://", 7) != 0 && strncasecmp(endpoint, "https://", 8) != 0)
        return fail(CKPT_EINVAL, "HF_ENDPOINT must start with https:// or http://");
    for (size_t end = strlen(endpoint); endpoint[end - 1] == '/';)
        endpoint[--end] = '\0';
    out->endpoint = endpoint;
    return CKPT_OK;
}

int hub_settings_read(struct hub_settings *out, struct arena *arena)
{
    const char *cache = either("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE");
    if (!cache && !variable("HF_HOME") && !either("XDG_CACHE_HOME", "HOME"))
        return fail(CKPT_EINVAL, "there is no folder for the Hub's cache: set HF_HOME");
    const char *caches = variable("XDG_CACHE_HOME");
    caches = caches ? caches : "~/.cache";
    const char *home = choose_path(arena, variable("HF_HOME"), caches, "huggingface");
    out->cache = choose_path(arena, cache, home, "hub");
    if (!home || !out->cache)
        return CKPT_ENOMEM;
    out->offline = is_true(either("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"));
    out->ca_bundle = either("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE");
    const char *stall = variable("HF_HUB_DOWNLOAD_TIMEOUT");
    out->stall_ms = stall ? 1000 * (int64_t)min_u64(strtoull(stall, NULL, 10), LONGEST_STALL_S) : 0;
    TRY(read_endpoint(out, arena));
    return out->offline ? CKPT_OK : read_token(out, arena, home);
}
