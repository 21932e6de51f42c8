#include "ops/scanner.h"

#include <algorithm>
#include <charconv>
#include <limits>

namespace ferrule::ops {
namespace {

bool isDigit(char c) { return c >= '0' && c <= '9'; }

bool isWordCharacter(char c) {
  return isDigit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || c == '.';
}

}  // namespace

void Scanner::skipSpaces() {
  rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r"), rest_.size()));
}

void Scanner::expected(std::string_view what) const {
  if (rest_.empty()) fail(concat("expected ", what, " but the line ends"));
  std::string found(rest_.substr(0, 24));
  std::ranges::replace_if(found, [](char c) { return c < ' ' || c > '~'; }, '?');
  fail(concat("expected ", what, " but found '", found, "'"));
}

bool Scanner::atEnd() {
  skipSpaces();
  return rest_.empty();
}

void Scanner::expectEnd() {
  if (!atEnd()) expected("the end of the line");
}

bool Scanner::startsWith(std::string_view punctuation) {
  skipSpaces();
  return rest_.starts_with(punctuation);
}

bool Scanner::accept(std::string_view punctuation) {
  if (!startsWith(punctuation)) return false;
  rest_.remove_prefix(punctuation.size());
  return true;
}

void Scanner::expect(std::string_view punctuation) {
  if (!accept(punctuation)) expected(concat("'", punctuation, "'"));
}

std::string_view Scanner::peekWord() {
  skipSpaces();
  return {rest_.begin(), std::ranges::find_if_not(rest_, isWordCharacter)};
}

bool Scanner::acceptWord(std::string_view word) { return peekWord() == word && accept(word); }

void Scanner::expectWord(std::string_view word) {
  if (!acceptWord(word)) expected(concat("'", word, "'"));
}

std::string_view Scanner::word(std::string_view what) {
  const std::string_view found = peekWord();
  if (found.empty()) expected(what);
  rest_.remove_prefix(found.size());
  return found;
}

std::string Scanner::quoted() {
  if (!accept("\"")) expected("a quoted string");
  std::string text;
  while (!rest_.empty()) {
    const char c = rest_.front();
    rest_.remove_prefix(1);
    if (c == '"') return text;
    if (c != '\\') {
      text += c;
    } else if (rest_.starts_with('n') || rest_.starts_with('"') || rest_.starts_with('\\')) {
      text += rest_.front() == 'n' ? '\n' : rest_.front();
      rest_.remove_prefix(1);
    } else {
      expected("n, a quote or a backslash after a backslash");
    }
  }
  expected("a closing quote");
}

bool Scanner::atInteger() {
  const size_t first = startsWith("-") ? 1 : 0;
  return first < rest_.size() && isDigit(rest_[first]);
}

int64_t Scanner::integer() {
  if (!atInteger()) expected("an integer");
  int64_t value = 0;
  const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
  if (error != std::errc()) expected("an integer that fits in 64 bits");
  rest_.remove_prefix(end - rest_.data());
  return value;
}

std::optional<double> Scanner::acceptFloat() {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  Scanner ahead = *this;
  const bool negative = ahead.accept("-");
  if (ahead.acceptWord("inf")) {
    *this = ahead;
    return negative ? -kInfinity : kInfinity;
  }
  if (acceptWord("nan")) return std::numeric_limits<double>::quiet_NaN();
  if (!atInteger() || ahead.peekWord().find_first_of(".e") == std::string_view::npos) return {};
  double value = 0;
  const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
  if (error != std::errc()) expected("a float that fits in 64 bits");
  rest_.remove_prefix(end - rest_.data());
  return value;
}

}  // namespace ferrule::ops
