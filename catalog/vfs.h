/* The SQLite VFS through which a connection reads and writes a pagefile. */
#ifndef CATALOG_VFS_H
#define CATALOG_VFS_H

#include "catalog/pagefile.h"

#include <sqlite3.h>

/* As sqlite3_open_v2. The connection has no journal, so it cannot roll back: close it instead. */
int vfs_open(sqlite3 **handle, struct pagefile *pagefile, int flags);

#endif
