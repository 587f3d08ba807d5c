import pytest


@pytest.fixture
async def page():
    from visitor import browser_page

    async with browser_page() as page:
        yield page
