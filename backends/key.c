/* Checking keys and prefixes, so that no backend has to. */
#include "backends/key.h"

#include "base/error.h"
#include "base/text.h"

#include <string.h>

/* Empty, "." and ".." are exactly the starts of "..". */
static bool is_name(const char *segment, size_t size)
{
    return size > 2 || strncmp(segment, "..", size) != 0;
}

/* The last segment, or NULL if one before it is not a name. */
static const char *skip_folders(const char *key)
{
    for (const char *slash; (slash = strchr(key, '/')) != NULL; key = slash + 1)
        if (!is_name(key, (size_t)(slash - key)))
            return NULL;
    return key;
}

bool key_is_valid(const char *key)
{
    const char *last = skip_folders(key);
    return last && is_name(last, strlen(last)) && strlen(key) <= KEY_LONGEST && text_is_utf8(key);
}

static int refuse(const char *key)
{
    if (strlen(key) > KEY_LONGEST)
        return fail(CKPT_ELIMIT, "the key '%.60s...' is longer than %d bytes", key, KEY_LONGEST);
    return fail(CKPT_EINVAL,
                "'%s' is not a valid key: use UTF-8 names joined by '/', none empty, '.' or '..'",
                key);
}

int key_check(const char *key)
{
    return key_is_valid(key) ? CKPT_OK : refuse(key);
}

int key_check_prefix(const char *prefix)
{
    return skip_folders(prefix) && strlen(prefix) <= KEY_LONGEST ? CKPT_OK : refuse(prefix);
}
