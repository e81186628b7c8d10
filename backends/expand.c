/* The rules are those of Python's os.path.expandvars and expanduser. */
#include "backends/expand.h"

#include "base/buffer.h"

#include <pwd.h>
#include <stdlib.h>
#include <string.h>

#define NAME_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

char *expand_variables(struct arena *arena, const char *text)
{
    struct buffer out = {0};
    for (const char *sign; (sign = strchr(text, '$')) != NULL;) {
        const char *brace = sign[1] == '{' ? strchr(sign, '}') : NULL;
        const char *start = sign + (brace ? 2 : 1);
        const char *end = brace ? brace : start + strspn(start, NAME_LETTERS);
        const char *name = arena_format(arena, "%.*s", (int)(end - start), start);
        const char *value = name ? secure_getenv(name) : NULL, *rest = end + (brace != NULL);
        buffer_printf(&out, "%.*s%s", (int)((value ? sign : rest) - text), text,
                      value ? value : "");
        out.failed |= !name;
        text = rest;
    }
    char *whole = out.failed ? NULL : arena_format(arena, "%s%s", buffer_text(&out), text);
    buffer_free(&out);
    return whole;
}

char *expand_home(struct arena *arena, const char *path)
{
    if (*path != '~')
        return arena_strdup(arena, path);
    int size = (int)strcspn(path + 1, "/");
    const char *user = arena_format(arena, "%.*s", size, path + 1);
    if (!user)
        return NULL;
    const char *home = *user ? NULL : secure_getenv("HOME");
    struct passwd entry, *found = NULL;
    char room[4096];
    if (*user && getpwnam_r(user, &entry, room, sizeof room, &found) == 0 && found)
        home = found->pw_dir;
    return home ? arena_format(arena, "%s%s", home, path + 1 + size) : arena_strdup(arena, path);
}
