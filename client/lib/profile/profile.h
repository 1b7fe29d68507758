/* The definition of the profile type that is opaque in throng.h. */
#ifndef THRONG_CLIENT_LIB_PROFILE_PROFILE_H
#define THRONG_CLIENT_LIB_PROFILE_PROFILE_H

#include "proto/identity/profile.h"

struct throng_profile {
    struct profile profile;
};

#endif
