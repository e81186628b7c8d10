/* Reading and editing a config.json member by member, which leaves the rest of its text alone. */
#include "engine/formats/model_config.h"

#include "base/text.h"
#include "engine/formats/cast.h"
#include "engine/formats/json.h"

#include <string.h>

#define SPACE " \t\r\n"
#define TIE_KEY "tie_word_embeddings"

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
static bool next_member(struct member *member, const char *object)
{
    const char *at = member->end ? member->end + strspn(member->end, SPACE) : object;
    if (*at != (member->end ? ',' : '{'))
        return false;
    member->start = at + 1;
    member->key = member->start + strspn(member->start, SPACE);
    if (*member->key != '"')
        return false;
    member->key_end = skip_string(member->key);
    at = member->key_end + strspn(member->key_end, SPACE);
    if (*at != ':')
        return false;
    member->value = at + 1 + strspn(at + 1, SPACE);
    member->end = skip_value(member->value);
    return true;
}

static bool is_string(const char *at, const char *text)
{
    return *at == '"' && text_starts_with(at + 1, text) && at[1 + strlen(text)] == '"';
}

static bool names_dtype(const struct member *member)
{
    return is_string(member->key, "dtype") || is_string(member->key, "torch_dtype");
}

static ckpt_dtype float_named(const struct member *member)
{
    for (ckpt_dtype dtype = CKPT_F16; dtype <= CKPT_F64; dtype++)
        if (is_string(member->value, cast_torch_name(dtype)))
            return dtype;
    return CKPT_DTYPE_NONE;
}

static const char *find_root(const char *text)
{
    text += json_mark_size(text, strlen(text));
    return text + strspn(text, SPACE);
}

static bool mentions(const struct member *member, const char *word)
{
    return memmem(member->value, (size_t)(member->end - member->value), word, strlen(word));
}

static void read_ties(struct model_config *config, const struct member *member)
{
    if (is_string(member->key, TIE_KEY)) {
        config->is_tied = mentions(member, "true");
        config->is_untied = mentions(member, "false");
    }
    if (is_string(member->key, "is_encoder_decoder"))
        config->is_encoder_decoder = mentions(member, "true");
    if (is_string(member->key, "architectures"))
        config->has_lm_head = mentions(member, "ForCausalLM") || mentions(member, "LMHeadModel");
}

static int read_object(struct model_config *config, struct arena *arena, const char *object,
                       unsigned depth)
{
    for (struct member member = {0}; depth <= DEEPEST_PART && next_member(&member, object);) {
        if (depth == 0 && names_dtype(&member))
            config->dtype = float_named(&member);
        if (depth == 0)
            read_ties(config, &member);
        if (is_string(member.key, "quantization_config"))
            config->is_quantized |= next_member(&(struct member){0}, member.value);
        bool is_type = is_string(member.key, "model_type");
        bool is_weights = depth == 0 && is_string(member.key, "transformers_weights");
        if ((is_type || is_weights) && *member.value == '"' && member.end > member.value + 2) {
            int size = (int)(member.end - member.value) - 2;
            const char *text = arena_format(arena, "%.*s", size, member.value + 1);
            if (!text)
                return CKPT_ENOMEM;
            if (is_type)
                TRY(VEC_PUSH(&config->model_types, text));
            else
                config->weights = text;
        }
        TRY(read_object(config, arena, member.value, depth + 1));
    }
    return CKPT_OK;
}

int model_config_read(struct model_config *config, struct arena *arena, const char *text)
{
    return read_object(config, arena, find_root(text), 0);
}

/* ---- Editing ---- */

struct editor {
    struct buffer *out;
    const char *copied; /* the text before this has been written */
    const char *dtype;
    bool is_transformers;
};

static void copy_until(struct editor *editor, const char *end)
{
    buffer_put(editor->out, editor->copied, (size_t)(end - editor->copied));
    editor->copied = end;
}

static bool has_key(const char *object, const char *key)
{
    for (struct member member = {0}; next_member(&member, object);)
        if (is_string(member.key, key))
            return true;
    return false;
}

/* In a config of transformers, any other object is a setting that only the model understands. */
static bool is_part(const struct editor *editor, const struct member *member)
{
    size_t size = strlen("_config\"");
    return !editor->is_transformers || has_key(member->value, "model_type") ||
           ((size_t)(member->key_end - member->key) > size &&
            text_starts_with(member->key_end - size, "_config\""));
}

static void edit_object(struct editor *editor, const char *object, unsigned depth)
{
    /* transformers gives a dtype to the model and its direct parts, whether or not they had one. */
    bool needs_one = editor->is_transformers && depth <= 1 && has_key(object, "model_type");
    bool lacks_one = needs_one && !has_key(object, "dtype") && !has_key(object, "torch_dtype");
    for (struct member member = {0}; depth <= DEEPEST_PART && next_member(&member, object);) {
        if (lacks_one) {
            copy_until(editor, member.key);
            buffer_printf(editor->out, "\"dtype\": \"%s\",", editor->dtype);
            editor->copied = member.start;
            lacks_one = false;
        }
        bool is_unset = needs_one && text_starts_with(member.value, "null");
        if (names_dtype(&member) && (float_named(&member) || is_unset)) {
            copy_until(editor, member.value);
            buffer_printf(editor->out, "\"%s\"", editor->dtype);
            editor->copied = member.end;
        } else if (is_part(editor, &member)) {
            edit_object(editor, member.value, depth + 1);
        }
    }
}

int model_config_set_dtype(struct buffer *out, const char *text, size_t size, ckpt_dtype dtype)
{
    const char *root = find_root(text);
    struct editor editor = {out, text, cast_torch_name(dtype), has_key(root, "model_type")};
    edit_object(&editor, root, 0);
    copy_until(&editor, text + size);
    return buffer_status(out);
}

static void untie_object(struct editor *editor, const char *object, unsigned depth)
{
    bool lacks_it = depth == 0 && !has_key(object, TIE_KEY);
    for (struct member member = {0}; depth <= DEEPEST_PART && next_member(&member, object);) {
        if (lacks_it) {
            copy_until(editor, member.key);
            buffer_printf(editor->out, "\"" TIE_KEY "\": false,");
            editor->copied = member.start;
            lacks_it = false;
        }
        if (is_string(member.key, TIE_KEY)) {
            copy_until(editor, member.value);
            buffer_printf(editor->out, "false");
            editor->copied = member.end;
        } else {
            untie_object(editor, member.value, depth + 1);
        }
    }
}

int model_config_untie(struct buffer *out, const char *text)
{
    struct editor editor = {.out = out, .copied = text};
    untie_object(&editor, find_root(text), 0);
    copy_until(&editor, text + strlen(text));
    return buffer_status(out);
}
