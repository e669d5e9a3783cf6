#include "client/cli/json_position.h"

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace shardplan::cli {
namespace {

// Steps through brackets, commas, colons, strings and bare words. It takes any
// text, and leaves judging it to Protobuf.
class Tokens {
 public:
  explicit Tokens(absl::string_view text) : text_(text) { Next(); }

  bool done() const { return start_ == text_.size(); }
  size_t offset() const { return start_; }
  absl::string_view text() const { return text_.substr(start_, end_ - start_); }
  // Whether the token is one of these punctuation marks.
  bool Is(absl::string_view marks) const {
    return !done() && absl::StrContains(marks, text_[start_]);
  }

  // The token as a key, alike in both of a field's spellings.
  std::string Key() const { return Folded(text()); }
  static std::string Folded(absl::string_view key) {
    return absl::AsciiStrToLower(
        absl::StrReplaceAll(key, {{"_", ""}, {"\"", ""}, {"'", ""}}));
  }

  void Next() {
    start_ = std::min(text_.find_first_not_of(" \t\r\n", end_), text_.size());
    end_ = start_ + 1;
    if (Is("\"'")) {  // Protobuf takes either kind.
      while (end_ < text_.size() && text_[end_] != text_[start_]) {
        end_ += text_[end_] == '\\' ? 2 : 1;
      }
      ++end_;
    } else if (!Is("[]{},:")) {
      end_ = text_.find_first_of("[]{},:\"' \t\r\n", end_);
    }
    end_ = std::min(end_, text_.size());
  }

  // From the start of an object's or a list's member to that of the next.
  // False if there is none.
  bool NextMember() {
    for (int depth = 0; !done() && (depth > 0 || !Is(",]}")); Next()) {
      depth += static_cast<int>(Is("[{")) - static_cast<int>(Is("]}"));
    }
    if (!Is(",")) return false;
    Next();
    return true;
  }

 private:
  absl::string_view text_;
  size_t start_ = 0;
  size_t end_ = 0;
};

}  // namespace

size_t OffsetOfField(absl::string_view text, absl::string_view error) {
  if (!absl::StrContains(text, '\n')) return 0;
  size_t offset = 0;
  Tokens tokens(text);
  for (const absl::string_view step :
       absl::StrSplit(error.substr(0, error.find_first_of(": ")),
                      absl::ByAnyChar(".[]"), absl::SkipEmpty())) {
    const bool is_list = tokens.Is("[");
    int index = 0;
    if (is_list ? !absl::SimpleAtoi(step, &index) : !tokens.Is("{")) break;
    tokens.Next();
    const std::string key = Tokens::Folded(step);
    while (is_list ? index-- > 0 : tokens.Key() != key) {
      if (!tokens.NextMember()) return offset;
    }
    offset = tokens.offset();
    if (is_list) continue;
    tokens.Next();  // To the colon,
    tokens.Next();  // and to the value.
  }
  return offset;
}

size_t OffsetOfRepeatedKey(absl::string_view text) {
  std::vector<std::set<std::string>> open_objects;
  for (Tokens tokens(text), last = tokens; !tokens.done(); tokens.Next()) {
    if (tokens.Is("{")) open_objects.emplace_back();
    if (open_objects.empty()) break;
    if (tokens.Is("}")) open_objects.pop_back();
    if (tokens.Is(":") && !open_objects.back().insert(last.Key()).second) {
      return last.offset();
    }
    last = tokens;
  }
  return 0;
}

std::optional<size_t> OffsetOfDeepList(absl::string_view text, int depth) {
  for (Tokens tokens(text); !tokens.done(); tokens.Next()) {
    if (tokens.Is("]")) ++depth;
    if (tokens.Is("[") && depth-- == 0) return tokens.offset();
  }
  return std::nullopt;
}

std::string QuoteNonFinite(absl::string_view text) {
  std::string quoted;
  size_t copied = 0;
  for (Tokens tokens(text); !tokens.done(); tokens.Next()) {
    const absl::string_view word = tokens.text();
    if (word != "Infinity" && word != "-Infinity" && word != "NaN") continue;
    absl::StrAppend(
        &quoted, text.substr(copied, tokens.offset() - copied), "\"",
        absl::AsciiStrToLower(absl::StripSuffix(word, "inity")), "\"");
    copied = tokens.offset() + word.size();
  }
  return absl::StrCat(quoted, text.substr(copied));
}

}  // namespace shardplan::cli
