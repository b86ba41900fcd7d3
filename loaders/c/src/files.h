// Mapping a file, and replacing one so that a kill at any moment leaves the old one or the new one, whole.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace trainexport {

// A whole file, read-only. It outlasts the file's removal or replacement.
class MappedFile {
 public:
  explicit MappedFile(const std::string& path);
  MappedFile(MappedFile&& other) noexcept;
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  const std::string& path() const { return path_; }
  std::string_view bytes() const { return {size_ ? static_cast<const char*>(start_) : "", size_}; }

  // Give its pages back. Those that are read again come back from the file.
  void release_pages() const;

 private:
  std::string path_;
  void* start_ = nullptr;
  size_t size_ = 0;
};

// It refuses to replace a folder, or a part of an artifact.
void replace_file(const std::string& path, const std::vector<std::string_view>& parts);

}  // namespace trainexport
