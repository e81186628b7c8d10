/* Reading the AWS files. They only look like INI: settings nest by indentation, a session token
 * makes a line of a thousand bytes, and ';' and '#' may be part of a value. */
#include "backends/s3/settings.h"

#include "backends/expand.h"
#include "base/buffer.h"
#include "base/text.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define SPACE " \t\r\n"
#define INHERITED "DEFAULT" /* the section whose settings all others in its file have too */

enum {
    FILE_LIMIT = 16 << 20
};

static char *trim(char *text)
{
    size_t size = strlen(text);
    while (size > 0 && strchr(SPACE, text[size - 1]))
        text[--size] = 0;
    return text + strspn(text, SPACE);
}

static int read_bytes(struct buffer *out, const char *path)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return fail_errno(errno, "cannot read %s", path);
    char piece[4096];
    for (size_t got = sizeof piece; got == sizeof piece && out->size <= FILE_LIMIT && !out->failed;)
        buffer_put(out, piece, got = fread(piece, 1, sizeof piece, file));
    int rc = ferror(file) ? fail_errno(errno, "cannot read %s", path) : CKPT_OK;
    fclose(file);
    buffer_put(out, "", 1);
    TRY(rc);
    TRY(buffer_status(out));
    if (out->size > FILE_LIMIT)
        return fail(CKPT_ELIMIT, "%s is larger than %d MiB", path, FILE_LIMIT >> 20);
    if (strlen(buffer_text(out)) + 1 < out->size)
        return fail(CKPT_EINVAL, "%s holds zero bytes, as UTF-16 does: save it as UTF-8", path);
    return CKPT_OK;
}

int aws_read_file(char **text, struct arena *arena, const char *path)
{
    struct buffer bytes = {0};
    int rc = read_bytes(&bytes, path);
    const char *start = buffer_text(&bytes);
    if (rc == CKPT_OK && text_starts_with(start, "\xef\xbb\xbf"))
        start += 3;
    *text = rc == CKPT_OK ? arena_strdup(arena, start) : NULL;
    buffer_free(&bytes);
    TRY(rc);
    if (!*text)
        return CKPT_ENOMEM;
    trim(*text);
    return CKPT_OK;
}

struct parser {
    struct aws_settings *settings;
    bool is_config; /* where sections are "[profile NAME]" rather than "[NAME]" */
    const char *kind, *section;
    const char *parent; /* the latest setting, if it had no value and so may have nested ones */
    size_t parent_indent;
};

static char *unquote(char *name)
{
    size_t size = strlen(name);
    if (size < 2 || !strchr("\"'", *name) || name[size - 1] != *name)
        return name;
    name[size - 1] = 0;
    return name + 1;
}

static int parse_heading(struct parser *parser, char *line)
{
    char *end = strchr(line, ']');
    if (!end)
        return fail(CKPT_EINVAL, "the section's name lacks its ']'");
    *end = 0;
    char *name = trim(line + 1), *gap = name + strcspn(name, SPACE);
    parser->kind = "profile";
    parser->section = name;
    parser->parent = NULL;
    if ((parser->is_config && strcmp(name, "default") != 0) || strcmp(name, INHERITED) == 0) {
        parser->section = *gap ? unquote(trim(gap + 1)) : "";
        parser->kind = name;
        *gap = 0;
    }
    return VEC_PUSH(&parser->settings->entries,
                    (struct aws_entry){parser->kind, parser->section, "", ""});
}

/* A comment after a value needs white space before it. A command keeps all of its line. */
static void cut_comment(const char *name, char *value)
{
    if (strcasecmp(name, "credential_process") == 0)
        return;
    for (char *at = value; (at = strpbrk(at, " \t")) != NULL; at++)
        if (at[1] == '#' || at[1] == ';')
            at[1] = 0;
}

static int parse_line(struct parser *parser, char *line)
{
    size_t indent = strspn(line, SPACE);
    line = trim(line);
    if (!*line || *line == '#' || *line == ';')
        return CKPT_OK;
    if (*line == '[')
        return parse_heading(parser, line);
    char *value = strpbrk(line, "=:");
    if (!value)
        return fail(CKPT_EINVAL, "expected 'name = value'");
    if (!parser->section)
        return fail(CKPT_EINVAL, "a setting comes before any [section]");
    *value++ = 0;
    const char *name = trim(line);
    cut_comment(name, value);
    value = trim(value);
    if (parser->parent && indent > parser->parent_indent) {
        name = arena_format(&parser->settings->arena, "%s.%s", parser->parent, name);
    } else {
        parser->parent = *value ? NULL : name;
        parser->parent_indent = indent;
    }
    if (!name)
        return CKPT_ENOMEM;
    return VEC_PUSH(&parser->settings->entries,
                    (struct aws_entry){parser->kind, parser->section, name, value});
}

/* A message gives the number of a line, never its text, which may be a key. */
static int parse_file(struct aws_settings *settings, const char *path, bool is_config)
{
    /* In a container, HOME is often a folder that the user may not even enter. */
    if (access(path, F_OK) != 0)
        return CKPT_OK;
    char *text;
    int rc = aws_read_file(&text, &settings->arena, path);
    if (rc != CKPT_OK)
        return rc == CKPT_ENOTFOUND ? CKPT_OK : rc;
    struct parser parser = {.settings = settings, .is_config = is_config};
    for (unsigned number = 1; *text; number++) {
        char *line = text, *end = text + strcspn(text, "\r\n");
        text = end + (*end != 0) + text_starts_with(end, "\r\n");
        *end = 0;
        if ((rc = parse_line(&parser, line)) != CKPT_OK)
            return fail_within(rc, "%s, line %u", path, number);
    }
    return CKPT_OK;
}

static int load_file(struct aws_settings *settings, const char *variable, const char *usual,
                     bool is_config)
{
    const char *path = aws_env(settings, variable), *home = aws_env(settings, "HOME");
    path = path ? path : usual;
    if (home && text_starts_with(path, "~/"))
        path = arena_format(&settings->arena, "%s%s", home, path + 1);
    return path ? parse_file(settings, path, is_config) : CKPT_ENOMEM;
}

static int copy_environment(struct aws_settings *out)
{
    for (char **pair = environ; pair && *pair; pair++) {
        if (!text_starts_with(*pair, "AWS_") && !text_starts_with(*pair, "HOME="))
            continue;
        char *value = arena_strdup(&out->arena, *pair);
        if (!value)
            return CKPT_ENOMEM;
        const char *name = strsep(&value, "=");
        bool is_path = value && (strcmp(name, "AWS_CONFIG_FILE") == 0 ||
                                 strcmp(name, "AWS_SHARED_CREDENTIALS_FILE") == 0);
        if (is_path && (!(value = expand_variables(&out->arena, value)) ||
                        !(value = expand_home(&out->arena, value))))
            return CKPT_ENOMEM;
        TRY(VEC_PUSH(&out->entries, (struct aws_entry){"env", "", name, value ? trim(value) : ""}));
    }
    return CKPT_OK;
}

int aws_settings_load(struct aws_settings *out, const struct aws_settings *earlier)
{
    *out = (struct aws_settings){0};
    if (!earlier)
        TRY(copy_environment(out));
    for (size_t i = 0; earlier && i < earlier->entries.count; i++)
        if (strcmp(earlier->entries.items[i].kind, "env") == 0)
            TRY(VEC_PUSH(&out->entries, earlier->entries.items[i]));
    TRY(load_file(out, "AWS_CONFIG_FILE", "~/.aws/config", true));
    out->credentials_at = out->entries.count;
    TRY(load_file(out, "AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials", false));

    const char *chosen = aws_env(out, "AWS_PROFILE");
    chosen = chosen ? chosen : aws_env(out, "AWS_DEFAULT_PROFILE");
    out->profile = chosen ? chosen : "default";
    if (strcmp(out->profile, "default") != 0 && !aws_has_profile(out, out->profile))
        return fail(CKPT_EINVAL,
                    "there is no AWS profile '%s': unset AWS_PROFILE, or add [profile %s] to the "
                    "config file",
                    out->profile, out->profile);
    return CKPT_OK;
}

void aws_settings_free(struct aws_settings *settings)
{
    VEC_FREE(&settings->entries);
    arena_free(&settings->arena);
}

/* Among the entries from `first` to before `end`. A section's heading has an empty name. A nested
 * block is inherited whole or not at all. */
static const struct aws_entry *find_in_file(const struct aws_entry *first,
                                            const struct aws_entry *end, const char *kind,
                                            const char *section, const char *name)
{
    const struct aws_entry *inherited = NULL;
    bool has_section = false, has_block = false;
    size_t block_size = strcspn(name, ".");
    for (const struct aws_entry *entry = end; entry != first;) {
        entry--;
        bool is_named = strcasecmp(entry->name, name) == 0;
        if (strcmp(entry->kind, kind) == 0 && strcmp(entry->section, section) == 0) {
            if (is_named)
                return entry;
            has_section |= !*entry->name;
            has_block |=
                strncasecmp(entry->name, name, block_size) == 0 && !entry->name[block_size];
        } else if (is_named && !inherited && strcmp(entry->kind, INHERITED) == 0) {
            inherited = entry;
        }
    }
    return has_section && !has_block ? inherited : NULL;
}

static const struct aws_entry *find(const struct aws_settings *settings, const char *kind,
                                    const char *section, const char *name)
{
    if (settings->entries.count == 0)
        return NULL;
    const struct aws_entry *first = settings->entries.items;
    const struct aws_entry *middle = first + settings->credentials_at;
    const struct aws_entry *found =
        find_in_file(middle, first + settings->entries.count, kind, section, name);
    return found ? found : find_in_file(first, middle, kind, section, name);
}

const char *aws_lookup(const struct aws_settings *settings, const char *kind, const char *section,
                       const char *name)
{
    const struct aws_entry *entry = find(settings, kind, section, name);
    return entry && *entry->value ? entry->value : NULL;
}

const char *aws_env(const struct aws_settings *settings, const char *variable)
{
    return aws_lookup(settings, "env", "", variable);
}

const char *aws_setting(const struct aws_settings *settings, const char *variable, const char *name)
{
    const char *value = aws_env(settings, variable);
    return value ? value : aws_lookup(settings, "profile", settings->profile, name);
}

bool aws_has_profile(const struct aws_settings *settings, const char *profile)
{
    return find(settings, "profile", profile, "") != NULL;
}

bool aws_is_true(const char *value)
{
    return value && (strcasecmp(value, "true") == 0 || strcasecmp(value, "yes") == 0 ||
                     strcmp(value, "1") == 0);
}
