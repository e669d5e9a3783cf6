// Plain HTTP to a server that a test has started.
#ifndef SHARDPLAN_TESTS_SERVER_SUPPORT_HTTP_H_
#define SHARDPLAN_TESTS_SERVER_SUPPORT_HTTP_H_

#include <string>

#include "absl/strings/string_view.h"

namespace shardplan {

struct HttpReply {
  std::string head;  // The status line and headers. Empty if none came.
  std::string body;
};

// `address` is 127.0.0.1:PORT.
HttpReply HttpGet(absl::string_view address, absl::string_view path);

}  // namespace shardplan

#endif  // SHARDPLAN_TESTS_SERVER_SUPPORT_HTTP_H_
