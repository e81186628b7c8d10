/* A name is near if a few edits give it, or if one of the two abbreviates the other. */
#include "tools/cli/suggest.h"

#include "tools/cli/failure.h"

#include <ctype.h>
#include <stdbool.h>
#include <string.h>

enum {
    LONGEST = 32
};

static size_t least(size_t a, size_t b)
{
    return a < b ? a : b;
}

/* Swapping two neighbours counts as one edit. */
static size_t edit_distance(const char *a, const char *b)
{
    size_t rows = strlen(a), columns = strlen(b), cost[LONGEST + 1][LONGEST + 1] = {0};
    for (size_t i = 0; i <= rows; i++)
        for (size_t j = 0; j <= columns; j++) {
            cost[i][j] = i + j;
            if (i > 0 && j > 0)
                cost[i][j] = least(least(cost[i - 1][j], cost[i][j - 1]) + 1,
                                   cost[i - 1][j - 1] + (a[i - 1] != b[j - 1]));
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                cost[i][j] = least(cost[i][j], cost[i - 2][j - 2] + 1);
        }
    return cost[rows][columns];
}

/* As "rm" does "remove". */
static bool abbreviates(const char *brief, const char *whole)
{
    if (!brief[0] || !brief[1] || brief[0] != whole[0])
        return false;
    for (; *brief && *whole; whole++)
        brief += *brief == *whole;
    return !*brief;
}

void suggestion_offer(struct suggestion *suggestion, const char *name)
{
    const char *bare = name + strspn(name, "-");
    size_t dashes = strspn(suggestion->word, "-"), size = suggestion->size - dashes;
    if (size > LONGEST || strlen(bare) > LONGEST)
        return;
    char word[LONGEST + 1] = "";
    for (size_t i = 0; i < size; i++)
        word[i] = (char)tolower((unsigned char)suggestion->word[dashes + i]);
    size_t distance = edit_distance(word, bare);
    bool is_near = distance <= (size + 1) / 4 || abbreviates(word, bare) || abbreviates(bare, word);
    if (is_near && (!suggestion->best || distance < suggestion->distance)) {
        suggestion->best = name;
        suggestion->distance = distance;
    }
}

int suggestion_refuse(const struct suggestion *suggestion, const char *kind)
{
    if (!suggestion->best)
        return misused("unknown %s '%s'", kind, suggestion->word);
    return misused("unknown %s '%s': did you mean '%s'?", kind, suggestion->word, suggestion->best);
}
