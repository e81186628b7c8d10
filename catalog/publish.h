/* The end of a transaction: making its draft what every client reads. */
#ifndef CATALOG_PUBLISH_H
#define CATALOG_PUBLISH_H

#include "catalog/pagefile.h"

/* Under the writers' `lock`. After a failure, close the file. */
int publish_draft(struct pagefile *pagefile, int lock);

#endif
