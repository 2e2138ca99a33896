/* Bytes as text, for JSON. The results live until the command ends. */
#pragma once

#include <stddef.h>

const char *base64_encode(const void *bytes, size_t size);
/* Ends in a zero that `size` does not count. NULL if the text is not base64. */
const char *base64_decode(const char *text, size_t *size);
