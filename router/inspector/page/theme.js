// Light or dark. This is no module, so that it runs before the first paint and the page never flashes.
{
  const NAME = "thinkroute.theme";
  const root = document.documentElement;
  const system = () => (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");

  try {
    root.dataset.theme = localStorage.getItem(NAME) ?? "";
  } catch {
    // The browser blocks storage. A choice then lasts until the page is reloaded.
  }

  addEventListener("DOMContentLoaded", () => {
    document.getElementById("theme").addEventListener("click", () => {
      const next = (root.dataset.theme || system()) === "dark" ? "light" : "dark";
      // To choose the system's theme is to follow the system again.
      root.dataset.theme = next === system() ? "" : next;
      try {
        localStorage.setItem(NAME, root.dataset.theme);
      } catch {
        // As above.
      }
    });
  });
}
