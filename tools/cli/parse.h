/* Strict parsers for what users type. A failure is wrong usage, and its message starts with `what`
 * and quotes the text. */
#ifndef TOOLS_CLI_PARSE_H
#define TOOLS_CLI_PARSE_H

#include <chunkpoint/chunkpoint.h>

/* A whole number, 0 or more. */
int parse_count(int64_t *count, const char *what, const char *text);

/* "4GB", "1.5 GiB" or plain bytes. */
int parse_size(int64_t *bytes, const char *what, const char *text);

/* "90s", "1.5h". */
int parse_duration(int64_t *ms, const char *what, const char *text);

/* "bf16", or another usual name of a type that export can cast to. */
int parse_float_dtype(ckpt_dtype *dtype, const char *text);

/* The rest point into the text, and on success cut it where the name ends. */

/* Each is "NAME=VALUE"; the name may hold '='. */
int parse_metrics(ckpt_metric *metrics, char *const *texts, size_t count);

/* "METRIC:min|max:K[:FROM_STEP]"; the name may hold ':'. */
int parse_best_rule(ckpt_rule *rule, char *text);

/* "RUN@STEP". */
int parse_run_and_step(int64_t *step, char *text);

#endif
