/* The release that this tree builds. */
#pragma once

#define TG_VERSION "0.3.0"
