/* Values as text, and users' text made harmless for where it is going. */
#ifndef TOOLS_CLI_TEXT_H
#define TOOLS_CLI_TEXT_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

/* People see this many digits of an id, which is enough to address a checkpoint. */
#define SHORT_ID "%.12s"

/* Returned by value, so `show_size(n).text` lasts to the end of the expression that holds it. */
struct short_text {
    char text[48];
};

/* The fewest digits that read back as the same double, or NaN, Infinity or -Infinity. */
struct short_text show_real(double value);

/* Likewise, but rounded to six digits. */
struct short_text show_rounded(double value);

/* In powers of 1000: "548 MB". */
struct short_text show_size(uint64_t bytes);

/* In UTC. */
struct short_text show_time(int64_t ms);
struct short_text show_time_as(int64_t ms, const char *strftime_format);

/* "1 run", "2 runs". */
struct short_text show_count(uint64_t count, const char *noun);

/* The caller frees the result. */
char *joined(const char *const *items, size_t count);

/* Reads one character and moves past it. A byte that is not UTF-8 reads as U+FFFD. */
uint32_t next_character(const char **text);

/* Whether a character could move the cursor, drive the terminal or reorder the line. */
bool is_control(uint32_t code);

/* Writes text with its control characters spelled out, and returns the columns that it fills. With
 * a NULL stream it only measures. */
size_t put_plain(FILE *out, const char *text);

/* The same for an element's content or a quoted attribute. */
void put_html(FILE *out, const char *text);

/* Prints a line through put_plain. */
void say(FILE *out, const char *format, ...) __attribute__((format(printf, 2, 3)));

#endif
