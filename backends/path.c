#include "backends/path.h"

#include "base/system.h"
#include "base/text.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

int path_join(char *path, const char *folder, const char *name)
{
    if (snprintf(path, PATH_MAX, "%s/%s", folder[1] ? folder : "", name) < PATH_MAX)
        return CKPT_OK;
    return fail(CKPT_ELIMIT, "%s/%s: the path is longer than %d bytes", folder, name, PATH_MAX - 1);
}

const char *path_split(char *folder, const char *path)
{
    const char *slash = strrchr(path, '/');
    size_t size = slash == path ? 1 : (size_t)(slash - path);
    memmove(folder, path, size);
    folder[size] = '\0';
    return slash + 1;
}

int path_name_temporary(char *temporary, const char *name)
{
    uint8_t random[TEMPORARY_DIGITS / 2];
    char digits[TEMPORARY_DIGITS + 1];
    TRY(random_fill(random, sizeof random));
    snprintf(temporary, NAME_MAX + 1, TEMPORARY_PREFIX "%s%.200s",
             text_from_bytes(digits, random, sizeof random), name);
    return CKPT_OK;
}

static int percent_decode(char *text, const char *url)
{
    char *out = text;
    for (const char *in = text; *in; in++, out++) {
        *out = *in;
        if (*in != '%')
            continue;
        char digits[3] = {0};
        for (size_t i = 0; i < 2 && in[1]; i++)
            digits[i] = (char)tolower((unsigned char)*++in);
        if (!text_to_bytes(out, 1, digits) || !*out)
            return fail(CKPT_EINVAL, "%s has a bad %% escape: write a percent sign as %%25", url);
    }
    *out = '\0';
    return CKPT_OK;
}

static bool skip_start(const char **text, const char *start)
{
    bool matches = strncasecmp(*text, start, strlen(start)) == 0;
    if (matches)
        *text += strlen(start);
    return matches;
}

int path_as_spelled(char *path, const char *address)
{
    const char *rest = address;
    bool is_url = skip_start(&rest, "file://localhost") || skip_start(&rest, "file://");
    if (is_url && *rest != '/')
        return fail(CKPT_EINVAL, "%s is not a folder of this host: write file:///absolute/path",
                    address);
    if (snprintf(path, PATH_MAX, "%s", rest) >= PATH_MAX)
        return fail(CKPT_ELIMIT, "%.60s...: the path is longer than %d bytes", address,
                    PATH_MAX - 1);
    return is_url ? percent_decode(path, address) : CKPT_OK;
}

int sync_descriptor(int fd)
{
    return fsync(fd) == 0 || errno == EINVAL || errno == ENOTSUP ? 0 : -1;
}
