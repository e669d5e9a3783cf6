#include "client/cli/terminal.h"

#include <algorithm>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace shardplan::cli {
namespace {

// A wider cell shifts the rest of its row, so that it does not pad all others.
constexpr size_t kWidestColumn = 64;

bool IsContinuationByte(char byte) { return (byte & 0xc0) == 0x80; }

// The length of the printable character that starts `text`, or 0.
size_t PrintableCharacterBytes(absl::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return absl::ascii_isprint(lead) ? 1 : 0;
  const size_t bytes = lead >= 0xf0 ? 4 : lead >= 0xe0 ? 3 : 2;
  if (lead < 0xc0 || lead > 0xf4 || text.size() < bytes) return 0;
  char32_t code = lead & (0x7f >> bytes);
  for (const char byte : text.substr(1, bytes - 1)) {
    if (!IsContinuationByte(byte)) return 0;
    code = code << 6 | (byte & 0x3f);
  }
  // Below these lie overlong forms and, for two bytes, the C1 controls.
  constexpr char32_t kFirstCode[] = {0xa0, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  const bool valid = code >= kFirstCode[bytes - 2] && code <= 0x10ffff;
  // These break a line, or reverse the order in which the rest of it is shown.
  const bool layout =
      (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  return valid && !surrogate && !layout ? bytes : 0;
}

}  // namespace

size_t PrintablePrefixBytes(absl::string_view text) {
  size_t end = 0;
  while (end < text.size()) {
    const size_t bytes = PrintableCharacterBytes(text.substr(end));
    if (bytes == 0) break;
    end += bytes;
  }
  return end;
}

std::string Printable(absl::string_view text) {
  std::string shown;
  while (true) {
    const size_t bytes = PrintablePrefixBytes(text);
    absl::StrAppend(&shown, text.substr(0, bytes));
    if (bytes == text.size()) return shown;
    absl::StrAppend(&shown, "\\x", absl::Hex(text[bytes], absl::kZeroPad2));
    text.remove_prefix(bytes + 1);
  }
}

size_t Columns(absl::string_view text) {
  return text.size() -
         std::count_if(text.begin(), text.end(), IsContinuationByte);
}

std::string FormatTable(Table rows, absl::string_view indent) {
  std::vector<size_t> widths;
  for (std::vector<std::string>& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = Printable(row[i]);
      const size_t width = Columns(row[i]);
      if (width <= kWidestColumn) widths[i] = std::max(widths[i], width);
    }
  }
  std::string text;
  for (const std::vector<std::string>& row : rows) {
    std::string line(indent);
    for (size_t i = 0; i < row.size(); ++i) {
      const size_t padding = widths[i] - std::min(widths[i], Columns(row[i]));
      line.append(row[i]).append(padding + 2, ' ');
    }
    absl::StrAppend(&text, absl::StripTrailingAsciiWhitespace(line), "\n");
  }
  return text;
}

std::string FormatParagraph(absl::string_view text) {
  constexpr size_t kColumns = 100;
  std::string lines;
  std::string line;
  for (const absl::string_view word :
       absl::StrSplit(Printable(text), ' ', absl::SkipEmpty())) {
    if (line.empty()) {
      line = " ";
    } else if (Columns(line) + 1 + Columns(word) > kColumns) {
      absl::StrAppend(&lines, line, "\n");
      line = "   ";
    }
    absl::StrAppend(&line, " ", word);
  }
  return absl::StrCat(lines, line, "\n");
}

absl::Status At(absl::string_view where, const absl::Status& error) {
  return {error.code(), absl::StrCat(where, ": ", error.message())};
}

void ReportError(const absl::Status& error) {
  // Most errors are about the input, and say so better than their code does.
  const std::string code =
      absl::IsInvalidArgument(error)
          ? ""
          : absl::StrCat(" (", absl::StatusCodeToString(error.code()), ")");
  std::cerr << absl::StrCat("shardplan: ", Printable(error.message()), code,
                            "\n");
}

}  // namespace shardplan::cli
