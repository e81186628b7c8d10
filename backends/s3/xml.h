/* The XML of AWS replies, as a small tree without attributes or namespaces. */
#ifndef BACKENDS_S3_XML_H
#define BACKENDS_S3_XML_H

#include "base/buffer.h"

struct xml_node {
    const char *name;
    char *text; /* "" unless the node is a leaf */
    struct xml_node *parent, *first, *last, *next;
};

/* `*root` is NULL if the bytes are not a whole document. Only running out of memory fails. */
int xml_parse(const struct xml_node **root, struct arena *arena, const struct buffer *bytes);

/* These take NULL for a node, and give NULL for one that is not there. */
bool xml_is(const struct xml_node *node, const char *name);
const struct xml_node *xml_child(const struct xml_node *node, const char *name);

/* Its next sibling of the same name. */
const struct xml_node *xml_next(const struct xml_node *node);
char *xml_text(const struct xml_node *node, const char *child);

/* Appends <name>text</name>. The text must have no control characters. */
void xml_put(struct buffer *out, const char *name, const char *text);

/* Whether an error's code says to slow down, which it may do under any status. */
bool aws_is_throttling(const char *code);

/* Milliseconds since 1970 of an ISO 8601 time, or 0 if it is not one. */
int64_t aws_parse_time(const char *text);

#endif
