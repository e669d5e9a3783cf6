#include "core/job/config_text.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace shardplan {

std::string Comment(absl::string_view text) {
  constexpr size_t kColumns = 96;
  std::string lines;
  std::string line = "#";
  for (const absl::string_view word :
       absl::StrSplit(text, absl::ByAnyChar(" \r\n"), absl::SkipEmpty())) {
    if (line.size() > 1 && line.size() + 1 + word.size() > kColumns) {
      absl::StrAppend(&lines, line, "\n");
      line = "#";
    }
    absl::StrAppend(&line, " ", word);
  }
  return absl::StrCat(lines, line, "\n");
}

}  // namespace shardplan
