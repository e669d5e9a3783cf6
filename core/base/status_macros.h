#ifndef SHARDPLAN_CORE_BASE_STATUS_MACROS_H_
#define SHARDPLAN_CORE_BASE_STATUS_MACROS_H_

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#define RETURN_IF_ERROR(expression)                                         \
  do {                                                                      \
    if (absl::Status failure = (expression); !failure.ok()) return failure; \
  } while (false)

// Declares or assigns `target` from an absl::StatusOr, or returns its error.
#define ASSIGN_OR_RETURN(target, expression) \
  SHARDPLAN_ASSIGN(SHARDPLAN_NAME(__LINE__), target, expression)

#define SHARDPLAN_PASTE(a, b) a##b
#define SHARDPLAN_NAME(line) SHARDPLAN_PASTE(result_on_line_, line)
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are declarations.
#define SHARDPLAN_ASSIGN(result, target, expression)   \
  auto result = (expression);                          \
  if (!result.ok()) return std::move(result).status(); \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#endif  // SHARDPLAN_CORE_BASE_STATUS_MACROS_H_
