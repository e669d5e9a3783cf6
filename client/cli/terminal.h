// Text on its way to a terminal.
#ifndef SHARDPLAN_CLIENT_CLI_TERMINAL_H_
#define SHARDPLAN_CLIENT_CLI_TERMINAL_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace shardplan::cli {

// How many leading bytes of `text` are UTF-8 without control characters.
size_t PrintablePrefixBytes(absl::string_view text);

// `text` with control characters and invalid UTF-8 written as \xNN. Anything
// that came from a file or the server passes through here before it is shown.
std::string Printable(absl::string_view text);

// Counts characters, not bytes.
size_t Columns(absl::string_view text);

// Rows of printable cells, aligned in columns, each line after `indent`.
using Table = std::vector<std::vector<std::string>>;
std::string FormatTable(Table rows, absl::string_view indent = "");

// Printable and indented lines of at most 100 columns, unless a word is longer.
// Those after the first are indented further.
std::string FormatParagraph(absl::string_view text);

template <typename Texts>
std::string FormatParagraphs(const Texts& texts) {
  std::string lines;
  for (const std::string& text : texts) lines += FormatParagraph(text);
  return lines;
}

// `error` with "`where`: " before its message.
absl::Status At(absl::string_view where, const absl::Status& error);

// Writes "shardplan: MESSAGE (CODE)" to standard error.
void ReportError(const absl::Status& error);

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_TERMINAL_H_
