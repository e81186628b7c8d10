/* Building the tree with Expat. A document type is refused, so no entity is ever expanded. */
#include "backends/s3/xml.h"

#include <expat.h>
#include <string.h>
#include <time.h>

struct builder {
    XML_Parser parser;
    struct arena *arena;
    struct xml_node *open;
    struct buffer text;
    bool out_of_memory;
};

static void on_start(void *arg, const char *name, const char **attributes)
{
    (void)attributes;
    struct builder *b = arg;
    struct xml_node *node = b->out_of_memory ? NULL : arena_alloc(b->arena, 1, sizeof *node);
    if (!node || !(node->name = arena_strdup(b->arena, name))) {
        b->out_of_memory = true;
        return;
    }
    node->parent = b->open;
    *(b->open->last ? &b->open->last->next : &b->open->first) = node;
    b->open->last = node;
    b->open = node;
    b->text.size = 0;
}

static void on_text(void *arg, const char *text, int size)
{
    buffer_printf(&((struct builder *)arg)->text, "%.*s", size, text);
}

static void on_end(void *arg, const char *name)
{
    (void)name;
    struct builder *b = arg;
    if (b->out_of_memory)
        return;
    b->open->text = arena_strdup(b->arena, b->open->first ? "" : buffer_text(&b->text));
    b->out_of_memory = !b->open->text || b->text.failed;
    b->open = b->open->parent;
}

static void on_doctype(void *arg, const char *name, const char *system, const char *id, int subset)
{
    (void)name, (void)system, (void)id, (void)subset;
    XML_StopParser(((struct builder *)arg)->parser, XML_FALSE);
}

int xml_parse(const struct xml_node **root, struct arena *arena, const struct buffer *bytes)
{
    *root = NULL;
    struct xml_node *document = arena_alloc(arena, 1, sizeof *document);
    struct builder b = {.parser = XML_ParserCreate(NULL), .arena = arena, .open = document};
    b.out_of_memory = !document || !b.parser;
    if (!b.out_of_memory) {
        XML_SetUserData(b.parser, &b);
        XML_SetElementHandler(b.parser, on_start, on_end);
        XML_SetCharacterDataHandler(b.parser, on_text);
        XML_SetStartDoctypeDeclHandler(b.parser, on_doctype);
        /* A server that is busy joining parts keeps the connection alive with white space. */
        const char *text = buffer_text(bytes);
        size_t blank = strspn(text, " \t\r\n");
        if (XML_Parse(b.parser, text + blank, (int)(bytes->size - blank), 1) == XML_STATUS_OK)
            *root = document->first;
    }
    XML_ParserFree(b.parser);
    buffer_free(&b.text);
    return b.out_of_memory ? fail(CKPT_ENOMEM, "out of memory") : CKPT_OK;
}

bool xml_is(const struct xml_node *node, const char *name)
{
    return node && strcmp(node->name, name) == 0;
}

static const struct xml_node *first_named(const struct xml_node *node, const char *name)
{
    while (node && !xml_is(node, name))
        node = node->next;
    return node;
}

const struct xml_node *xml_child(const struct xml_node *node, const char *name)
{
    return node ? first_named(node->first, name) : NULL;
}

const struct xml_node *xml_next(const struct xml_node *node)
{
    return node ? first_named(node->next, node->name) : NULL;
}

char *xml_text(const struct xml_node *node, const char *child)
{
    node = xml_child(node, child);
    return node ? node->text : NULL;
}

void xml_put(struct buffer *out, const char *name, const char *text)
{
    buffer_printf(out, "<%s>", name);
    for (; *text; text++)
        if (strchr("<>&", *text))
            buffer_printf(out, "&#%d;", *text);
        else
            buffer_put(out, text, 1);
    buffer_printf(out, "</%s>", name);
}

/* By part, since S3 passes on other services' codes, as in KMS.ThrottlingException. */
bool aws_is_throttling(const char *code)
{
    static const char *const parts[] = {"Throttl",
                                        "SlowDown",
                                        "TooManyRequests",
                                        "RequestLimitExceeded",
                                        "BandwidthLimitExceeded",
                                        "LimitExceededException",
                                        "ThroughputExceeded",
                                        "TransactionInProgress",
                                        "PriorRequestNotComplete"};
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        if (strstr(code, parts[i]))
            return true;
    return false;
}

int64_t aws_parse_time(const char *text)
{
    struct tm parts = {0}, zone = {0};
    const char *rest = text ? strptime(text, "%Y-%m-%dT%H:%M:%S", &parts) : NULL;
    if (text && !rest)
        rest = strptime(text, "%Y-%m-%d %H:%M:%S", &parts);
    if (!rest)
        return 0;
    rest += strspn(rest, ".0123456789");
    if (*rest && strcmp(rest, "UTC") != 0 && !strptime(rest, "%z", &zone))
        return 0;
    return ((int64_t)timegm(&parts) - zone.tm_gmtoff) * 1000;
}
