/* The standard AWS settings: environment variables, and the config and credentials files.
 *
 * They are copied when a store is opened, so worker threads never read the environment. Values are
 * trimmed, an empty one counts as unset, and all last as long as the settings. */
#ifndef BACKENDS_S3_SETTINGS_H
#define BACKENDS_S3_SETTINGS_H

#include "base/memory.h"

struct aws_entry {
    const char *kind;    /* "profile", "services" or another word; "env" for a variable */
    const char *section; /* the name after that word */
    const char *name;    /* "s3.addressing_style" for one that is nested under "s3" */
    const char *value;
};

struct aws_settings {
    struct arena arena;
    VEC(struct aws_entry) entries; /* later ones win */
    size_t credentials_at;         /* where the entries of the credentials file start */
    const char *profile;           /* the chosen one */
};

/* Reads the files that the environment names. The environment is that of `earlier`, or if that is
 * NULL the process's. Free `out` even after a failure. */
int aws_settings_load(struct aws_settings *out, const struct aws_settings *earlier);
void aws_settings_free(struct aws_settings *settings);

/* These give NULL for what is not set. */
const char *aws_env(const struct aws_settings *settings, const char *variable);
const char *aws_lookup(const struct aws_settings *settings, const char *kind, const char *section,
                       const char *name);

/* The variable, or else the chosen profile's setting. */
const char *aws_setting(const struct aws_settings *settings, const char *variable,
                        const char *name);

bool aws_has_profile(const struct aws_settings *settings, const char *profile);
bool aws_is_true(const char *value);

/* Reads a small UTF-8 file, without its byte order mark and the white space at its end. */
int aws_read_file(char **text, struct arena *arena, const char *path);

#endif
