/* Imports clients that were enrolled elsewhere into the credential database. Each function prints its result and
 * returns an exit code. */
#ifndef THRONG_SERVER_COMMANDS_CREDENTIALS_IMPORT_H
#define THRONG_SERVER_COMMANDS_CREDENTIALS_IMPORT_H

/* Imports the NULL-terminated `paths`. Each is a profile, or a directory of files whose names end in .profile. */
int import_profiles(const char *directory, char *const *paths);

/* Imports every client in the credential directory or seen.db, except those that were removed with --forget. */
int import_seen_clients(const char *directory);

#endif
