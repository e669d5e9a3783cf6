#include "client/cli/flags.h"

#include "absl/flags/flag.h"
#include "shardplan/client.h"

ABSL_FLAG(std::string, server, "127.0.0.1:50051", "the server's HOST:PORT");
ABSL_FLAG(absl::Duration, timeout, shardplan::ClientOptions().timeout,
          "how long each call may take, such as 500ms or 2m");
ABSL_FLAG(bool, json, false, "print each response as a line of JSON");

ABSL_FLAG(std::string, mesh, "", "the mesh, such as dp=4,tp=8 or 4x8");
ABSL_FLAG(bool, reverse, false, "place the inputs to suit the outputs");
ABSL_FLAG(std::string, processes, "",
          "show only these process ids, such as 0,9");
