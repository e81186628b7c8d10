/* Guessing which name a mistyped word was meant to be. */
#ifndef TOOLS_CLI_SUGGEST_H
#define TOOLS_CLI_SUGGEST_H

#include <stddef.h>

/* Set `word` and `size`, and offer each name. */
struct suggestion {
    const char *word;
    size_t size;
    const char *best; /* NULL while none is near enough */
    size_t distance;
};

void suggestion_offer(struct suggestion *suggestion, const char *name);

/* A usage error that says what the word is not, and what it may be. */
int suggestion_refuse(const struct suggestion *suggestion, const char *kind);

#endif
