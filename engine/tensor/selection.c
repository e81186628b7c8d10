/* Matching and shortening tensor names by prefix, for the options `only` and `strip`. Every file
 * format and language binding uses these, so that they all agree. */
#include "base/text.h"

#include <chunkpoint/bindings.h>
#include <string.h>

ckpt_match ckpt_name_match(const char *name, const char *const *prefixes, size_t count)
{
    ckpt_match match = CKPT_MATCH_NONE;
    size_t size = strlen(name);
    for (size_t i = 0; i < count; i++) {
        const char *prefix = prefixes[i];
        bool is_under = text_starts_with(prefix, name) && prefix[size] == '.';
        if (text_starts_with(name, prefix) || (is_under && !prefix[size + 1]))
            return CKPT_MATCH_WHOLE;
        if (is_under)
            match = CKPT_MATCH_INSIDE;
    }
    return match;
}

const char *ckpt_name_strip(const char *name, const char *prefix)
{
    if (!prefix || !*prefix || !text_starts_with(name, prefix))
        return name;
    const char *rest = name + strlen(prefix);
    bool ends_midway = !strchr("./", rest[-1]);
    return rest + (ends_midway && (*rest == '.' || *rest == '/'));
}
