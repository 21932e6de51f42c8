#include "schema/scanner.h"

#include "support/error.h"

namespace ferrule::schema {
namespace {

/// Each letter after a backslash, and the character that it stands for.
constexpr std::string_view kEscapeLetters = "\\'\"abfnrtv";
constexpr std::string_view kEscapeMeanings = "\\'\"\a\b\f\n\r\t\v";
constexpr size_t kExcerptBytes = 24;

bool isDigit(char c) { return c >= '0' && c <= '9'; }
bool isLetter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }

}  // namespace

char Scanner::peek() {
  while (current() == ' ' || current() == '\t' || current() == '\n' || current() == '\r') ++at_;
  return current();
}

bool Scanner::atEnd() {
  peek();
  return at_ == text_.size();
}

bool Scanner::atName() { return isLetter(peek()); }

bool Scanner::accept(std::string_view symbol) {
  if (peek() != symbol.front() || !text_.substr(at_).starts_with(symbol)) return false;
  at_ += symbol.size();
  return true;
}

void Scanner::expect(std::string_view symbol) {
  if (!accept(symbol)) failExpecting(concat("'", symbol, "'"));
}

std::string Scanner::name(std::string_view what) {
  if (!atName()) failExpecting(what);
  const size_t start = at_;
  while (isLetter(current()) || isDigit(current())) ++at_;
  return std::string(text_.substr(start, at_ - start));
}

size_t Scanner::skipDigits() {
  const size_t start = at_;
  while (isDigit(current())) ++at_;
  return at_ - start;
}

std::string_view Scanner::number() {
  peek();
  const size_t start = at_;
  if (current() == '-') ++at_;
  size_t digits = skipDigits();
  if (current() == '.') {
    ++at_;
    digits += skipDigits();
  }
  if (digits > 0 && (current() == 'e' || current() == 'E')) {
    ++at_;
    if (current() == '-' || current() == '+') ++at_;
    digits = skipDigits();
  }
  if (digits == 0) {
    at_ = start;
    failExpecting("a number");
  }
  return text_.substr(start, at_ - start);
}

std::string Scanner::quoted() {
  const char mark = peek();
  std::string bytes;
  for (++at_; current() != mark;) {
    if (at_ == text_.size()) fail("a string is not closed");
    const char c = text_[at_++];
    bytes += c == '\\' ? escaped() : c;
  }
  ++at_;
  return bytes;
}

char Scanner::escaped() {
  if (const size_t index = kEscapeLetters.find(current()); index != std::string_view::npos) {
    ++at_;
    return kEscapeMeanings[index];
  }
  int code = 0;
  for (const char highest : {'3', '7', '7'}) {
    if (current() < '0' || current() > highest) fail("a string has an unknown escape");
    code = code * 8 + (text_[at_++] - '0');
  }
  return static_cast<char>(code);
}

void Scanner::fail(std::string_view problem) const {
  throw InvalidInput(concat(problem, " at column ", at_ + 1, " of the schema"));
}

void Scanner::failExpecting(std::string_view what) {
  const std::string found = atEnd() ? "the end" : quote(text_.substr(at_, kExcerptBytes));
  fail(concat("expected ", what, " but found ", found));
}

std::string quote(std::string_view bytes) {
  std::string text = "\"";
  for (const char c : bytes) {
    if (const size_t index = kEscapeMeanings.find(c); index != std::string_view::npos) {
      text += {'\\', kEscapeLetters[index]};
    } else if (c >= ' ' && c <= '~') {
      text += c;
    } else {
      text += '\\';
      for (const int shift : {6, 3, 0}) {
        text += static_cast<char>('0' + ((static_cast<unsigned char>(c) >> shift) & 7));
      }
    }
  }
  return text + '"';
}

}  // namespace ferrule::schema
