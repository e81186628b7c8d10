/* Users' text in the page. Whatever a user named or wrote goes through these, or put_html. */
#ifndef TOOLS_CLI_REPORT_HTML_H
#define TOOLS_CLI_REPORT_HTML_H

#include "tools/cli/text.h"

/* `open` and `close` are markup. */
void put_between(FILE *out, const char *open, const char *text, const char *close);

/* Text of more than `most` bytes loses its middle, since paths and names differ at their ends. */
void put_shortened(FILE *out, const char *text, size_t most);

/* Likewise in an element, with more of the text to see on hovering. */
void put_abridged(FILE *out, const char *text, size_t most);

/* Shortens text to at most `most` bytes, between characters. Returns whether it did. */
bool cut(char *text, size_t most);

#endif
