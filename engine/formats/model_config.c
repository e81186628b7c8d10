/* Reading and editing a config.json member by member, which leaves the rest of its text alone. */
#include "engine/formats/model_config.h"

#include "base/text.h"
#include "engine/formats/cast.h"
#include "engine/formats/json.h"

#include <string.h>

#define SPACE " \t\r\n"

enum {
    DEEPEST_PART = 8
};

/* It runs from `start`, which is just after a brace or a comma, to `end`. */
struct member {
    const char *start, *key, *key_end, *value, *end;
};

static const char *skip_string(const char *at)
{
    for (at++; *at && *at != '"'; at++)
        at += at[0] == '\\' && at[1];
    return at + (*at == '"');
}

static const char *skip_value(const char *at)
{
    size_t depth = 0;
    while (*at && (depth > 0 || !strchr(",]}" SPACE, *at))) {
        depth += *at == '{' || *at == '[';
        depth -= *at == '}' || *at == ']';
        at = *at == '"' ? skip_string(at) : at + 1;
    }
    return at;
}

/* Start with a zeroed member. A value that is not an object has no members. */
static bool next_member(struct member *each, const char *object)
{
    const char *at = each->end ? each->end + strspn(each->end, SPACE) : object;
    if (*at != (each->end ? ',' : '{'))
        return false;
    each->start = at + 1;
    each->key = each->start + strspn(each->start, SPACE);
    if (*each->key != '"')
        return false;
    each->key_end = skip_string(each->key);
    at = each->key_end + strspn(each->key_end, SPACE);
    if (*at != ':')
        return false;
    each->value = at + 1 + strspn(at + 1, SPACE);
    each->end = skip_value(each->value);
    return true;
}

static bool is_string(const char *at, const char *text)
{
    return *at == '"' && text_starts_with(at + 1, text) && at[1 + strlen(text)] == '"';
}

static bool names_dtype(const struct member *each)
{
    return is_string(each->key, "dtype") || is_string(each->key, "torch_dtype");
}

static ckpt_dtype float_named(const struct member *each)
{
    for (ckpt_dtype dtype = CKPT_F16; dtype <= CKPT_F64; dtype++)
        if (is_string(each->value, cast_torch_name(dtype)))
            return dtype;
    return CKPT_DTYPE_NONE;
}

static const char *find_root(const char *text)
{
    text += json_mark_size(text, strlen(text));
    return text + strspn(text, SPACE);
}

static int read_object(struct model_config *config, struct arena *memory, const char *object,
                       unsigned depth)
{
    for (struct member each = {0}; depth <= DEEPEST_PART && next_member(&each, object);) {
        if (depth == 0 && names_dtype(&each))
            config->dtype = float_named(&each);
        if (is_string(each.key, "quantization_config"))
            config->is_quantized |= next_member(&(struct member){0}, each.value);
        bool is_type = is_string(each.key, "model_type");
        bool is_weights = depth == 0 && is_string(each.key, "transformers_weights");
        if ((is_type || is_weights) && *each.value == '"' && each.end > each.value + 2) {
            int size = (int)(each.end - each.value) - 2;
            const char *text = arena_format(memory, "%.*s", size, each.value + 1);
            if (!text)
                return CKPT_ENOMEM;
            if (is_type)
                TRY(VEC_PUSH(&config->model_types, text));
            else
                config->weights = text;
        }
        TRY(read_object(config, memory, each.value, depth + 1));
    }
    return CKPT_OK;
}

int model_config_read(struct model_config *config, struct arena *memory, const char *text)
{
    return read_object(config, memory, find_root(text), 0);
}

/* ---- Editing ---- */

struct editor {
    struct buffer *out;
    const char *copied; /* the text before this has been written */
    const char *dtype;
    bool is_transformers;
};

static void copy_until(struct editor *edit, const char *end)
{
    buffer_put(edit->out, edit->copied, (size_t)(end - edit->copied));
    edit->copied = end;
}

static bool has_key(const char *object, const char *key)
{
    for (struct member each = {0}; next_member(&each, object);)
        if (is_string(each.key, key))
            return true;
    return false;
}

/* In a config of transformers, any other object is a setting that only the model understands. */
static bool is_part(const struct editor *edit, const struct member *each)
{
    size_t size = strlen("_config\"");
    return !edit->is_transformers || has_key(each->value, "model_type") ||
           ((size_t)(each->key_end - each->key) > size &&
            text_starts_with(each->key_end - size, "_config\""));
}

static void edit_object(struct editor *edit, const char *object, unsigned depth)
{
    /* transformers gives a dtype to the model and its direct parts, whether or not they had one. */
    bool needs_one = edit->is_transformers && depth <= 1 && has_key(object, "model_type");
    bool lacks_one = needs_one && !has_key(object, "dtype") && !has_key(object, "torch_dtype");
    for (struct member each = {0}; depth <= DEEPEST_PART && next_member(&each, object);) {
        if (lacks_one) {
            copy_until(edit, each.key);
            buffer_printf(edit->out, "\"dtype\": \"%s\",", edit->dtype);
            edit->copied = each.start;
            lacks_one = false;
        }
        bool is_unset = needs_one && text_starts_with(each.value, "null");
        if (names_dtype(&each) && (float_named(&each) || is_unset)) {
            copy_until(edit, each.value);
            buffer_printf(edit->out, "\"%s\"", edit->dtype);
            edit->copied = each.end;
        } else if (is_part(edit, &each)) {
            edit_object(edit, each.value, depth + 1);
        }
    }
}

int model_config_set_dtype(struct buffer *out, const char *text, size_t size, ckpt_dtype dtype)
{
    const char *root = find_root(text);
    struct editor edit = {out, text, cast_torch_name(dtype), has_key(root, "model_type")};
    edit_object(&edit, root, 0);
    copy_until(&edit, text + size);
    return buffer_status(out);
}
