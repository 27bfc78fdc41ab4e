// A module of glibc's name service switch, like Slurm's, that knows one host: head is 10.0.0.1.
#include <netdb.h>
#include <nss.h>
#include <string.h>

enum nss_status _nss_cleave_gethostbyname2_r(const char* name, int family, struct hostent* host,
                                             char* buffer, size_t size, int* error,
                                             int* host_error) {
  static char address[] = {10, 0, 0, 1};
  static char* addresses[] = {address, NULL};
  static char* aliases[] = {NULL};
  if (family != AF_INET || strcmp(name, "head") != 0) {
    *host_error = HOST_NOT_FOUND;
    return NSS_STATUS_NOTFOUND;
  }
  *host = (struct hostent){"head", aliases, AF_INET, sizeof address, addresses};
  return NSS_STATUS_SUCCESS;
}
