// Early returns for absl::Status. The client shares no code with the core.
#ifndef SHARDPLAN_CLIENT_CLI_STATUS_MACROS_H_
#define SHARDPLAN_CLIENT_CLI_STATUS_MACROS_H_

#include <utility>

#include "absl/status/status.h"

#define RETURN_IF_ERROR(expression)                                   \
  do {                                                                \
    if (absl::Status error = (expression); !error.ok()) return error; \
  } while (false)

#define ASSIGN_OR_RETURN(target, expression) \
  SHARDPLAN_CLI_ASSIGN(SHARDPLAN_CLI_NAME(__LINE__), target, expression)

#define SHARDPLAN_CLI_NAME(line) SHARDPLAN_CLI_PASTE(line)
#define SHARDPLAN_CLI_PASTE(line) status_or_##line
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are declarations.
#define SHARDPLAN_CLI_ASSIGN(result, target, expression) \
  auto result = (expression);                            \
  if (!result.ok()) return result.status();              \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#endif  // SHARDPLAN_CLIENT_CLI_STATUS_MACROS_H_
